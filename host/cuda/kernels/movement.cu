// Copies along strided walks, and changes of width.

// The innermost dimension comes first.
struct View {
    int offset;
    u32 axes;
    u32 counts[8];
    int strides[8];
};

INLINE int place_in(const View& view, u32 nth) {
    int place = view.offset;
    // A fixed count, so that the loop unrolls and the view stays in constant memory.
    for (u32 axis = 0; axis < 8; axis++) {
        if (axis < view.axes) {
            place += (int)(nth % view.counts[axis]) * view.strides[axis];
            nth /= view.counts[axis];
        }
    }
    return place;
}

#define MOVES(T, bytes)                                                    \
    KERNEL read_view_##bytes(T* to, const T* from, View view, u32 count) { \
        FOR_EACH(i, count) to[i] = from[place_in(view, i)];                \
    }                                                                      \
    KERNEL write_view_##bytes(T* to, const T* from, View view, u32 count) { \
        FOR_EACH(i, count) to[place_in(view, i)] = from[i];                \
    }

MOVES(u8, 1)
MOVES(u32, 4)
MOVES(u64, 8)

// To the nearest, ties to even. NaN stays NaN.
INLINE u16 narrowed(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (u16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

KERNEL read_view_to_bf16(u16* to, const float* from, View view, u32 count) {
    FOR_EACH(i, count) to[i] = narrowed(from[place_in(view, i)]);
}

KERNEL read_view_from_bf16(float* to, const u16* from, View view, u32 count) {
    FOR_EACH(i, count) to[i] = __uint_as_float((u32)from[place_in(view, i)] << 16);
}

// Adds `from`, repeated if it is shorter: a gradient to a sum, or a bias to each row.
KERNEL add(float* to, const float* from, u32 period, u32 count) {
    FOR_EACH(i, count) to[i] += from[period == count ? i : i % period];
}
