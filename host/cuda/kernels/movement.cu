// Writes along strided walks.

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

#define WRITE_VIEW(T, bytes)                                                \
    KERNEL write_view_##bytes(T* to, const T* from, View view, u32 count) { \
        FOR_EACH(i, count) to[place_in(view, i)] = from[i];                 \
    }

WRITE_VIEW(u8, 1)
WRITE_VIEW(u16, 2)
WRITE_VIEW(u32, 4)
WRITE_VIEW(u64, 8)
WRITE_VIEW(Bits128, 16)

KERNEL write_view_rounded(bf16* to, const float* from, View view, u32 count) {
    FOR_EACH(i, count) to[place_in(view, i)] = from[i];
}

// Adds a gradient to a sum.
KERNEL add(float* to, const float* from, u32 count) {
    FOR_EACH(i, count) to[i] += from[i];
}
