// Reading elements by index, and the gradient of that.

// `picks` elements out of each line of [outer, length, inner].
struct Lookup {
    u32 outer, length, inner, picks;
    // All lines share `picks` indices; otherwise each element picked has its own.
    u32 shared;
};

#define GATHER(T, bytes)                                                                          \
    KERNEL gather_##bytes(T* to, const T* from, const i64* indices, Lookup lookup, BadIndex* bad_index) { \
        FOR_EACH(i, lookup.outer * lookup.picks * lookup.inner) {                                 \
            const u32 row = i / lookup.inner, outer = row / lookup.picks;                         \
            const i64 index = indices[lookup.shared ? row % lookup.picks : i];                    \
            const u32 place = (outer * lookup.length + (u32)index) * lookup.inner + i % lookup.inner; \
            to[i] = is_bad(index, lookup.length, bad_index) ? T() : from[place];                             \
        }                                                                                         \
    }

GATHER(u8, 1)
GATHER(u16, 2)
GATHER(u32, 4)
GATHER(u64, 8)
GATHER(Bits128, 16)

// Adds into the output. Each element of the output has one owner, the thread of its line whose `part`
// is its index modulo `parts`, so repeated indices add up in their own order.
KERNEL scatter_add(float* to, const float* from, const i64* indices, Lookup lookup, BadIndex* bad_index, u32 parts) {
    FOR_EACH(i, lookup.outer * parts * lookup.inner) {
        const u32 column = i % lookup.inner, part = i / lookup.inner % parts;
        const u32 outer = i / lookup.inner / parts;
        for (u32 pick = 0; pick < lookup.picks; pick++) {
            const u32 source = (outer * lookup.picks + pick) * lookup.inner + column;
            const i64 index = indices[lookup.shared ? pick : source];
            if (!is_bad(index, lookup.length, bad_index) && (u32)index % parts == part) {
                to[(outer * lookup.length + (u32)index) * lookup.inner + column] += from[source];
            }
        }
    }
}

// The host learns of a bad index only after the all-reduce. A NaN keeps peers from applying the
// step.
KERNEL spoil_if_bad_index(float* total, const BadIndex* bad_index) {
    FOR_EACH(i, 1) if (bad_index->length != 0) total[i] = NOT_A_NUMBER;
}
