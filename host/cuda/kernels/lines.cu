// Kernels that work along lines: a buffer seen as [outer, length, inner].

struct Lines {
    u32 outer, length, inner;

    __device__ u32 start(u32 line) const { return line / inner * length * inner + line % inner; }
};

// The first of the largest, or the first NaN.
KERNEL argmax(i64* to, const float* from, Lines lines) {
    FOR_EACH(i, lines.outer * lines.inner) {
        const float* line = from + lines.start(i);
        float best = -INFINITE;
        u32 winner = 0;
        for (u32 at = 0; at < lines.length; at++) {
            const float value = line[at * lines.inner];
            if (value > best || (value != value && best == best)) best = value, winner = at;
        }
        to[i] = winner;
    }
}

// `TEAM` threads share a line: one, or a warp.
template <u32 TEAM> INLINE void softmax(float* to, const float* from, Lines lines, u32 is_log) {
    const u32 lane = threadIdx.x % TEAM, teams = gridDim.x * (BLOCK / TEAM);
    const Larger larger;
    for (u32 i = (blockIdx.x * BLOCK + threadIdx.x) / TEAM; i < lines.outer * lines.inner; i += teams) {
        const float* x = from + lines.start(i);
        float* y = to + lines.start(i);
        float largest = -INFINITE;
        for (u32 at = lane; at < lines.length; at += TEAM) largest = larger(largest, x[at * lines.inner]);
        if (TEAM > 1) largest = across_warp(largest, larger);

        float sum = 0.0f;
        for (u32 at = lane; at < lines.length; at += TEAM) sum += expf(x[at * lines.inner] - largest);
        if (TEAM > 1) sum = across_warp(sum, Sum());

        const float logarithm = logf(sum);
        for (u32 at = lane; at < lines.length; at += TEAM) {
            const float shifted = x[at * lines.inner] - largest;
            y[at * lines.inner] = is_log ? shifted - logarithm : expf(shifted) / sum;
        }
    }
}

KERNEL softmax_by_thread(float* to, const float* from, Lines lines, u32 is_log) {
    softmax<1>(to, from, lines, is_log);
}

KERNEL softmax_by_warp(float* to, const float* from, Lines lines, u32 is_log) {
    softmax<WARP>(to, from, lines, is_log);
}
