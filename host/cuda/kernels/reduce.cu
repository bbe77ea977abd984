// Kernels that work along lines: a buffer seen as [outer, length, inner].

struct Lines {
    u32 outer, length, inner;

    __device__ u32 start(u32 line) const { return line / inner * length * inner + line % inner; }
};

enum { SUM, MAX, MIN };

struct Fold {
    u32 kind;

    __device__ float start() const { return kind == SUM ? 0.0f : kind == MAX ? -INFINITE : INFINITE; }
    __device__ float operator()(float a, float b) const {
        return kind == SUM ? a + b : kind == MAX ? maximum(a, b) : minimum(a, b);
    }
};

// Both folds cut each line into `parts` of `stretch` numbers, and give [outer, parts, inner].

// A thread a part, for neighbouring lines that lie side by side, and for short ones.
KERNEL fold_by_thread(float* to, const float* from, Lines lines, Fold fold, u32 parts, u32 stretch) {
    FOR_EACH(i, lines.outer * parts * lines.inner) {
        const u32 column = i % lines.inner, part = i / lines.inner % parts;
        const float* line = from + lines.start(i / lines.inner / parts * lines.inner + column);
        float result = fold.start();
        for (u32 at = part * stretch; at < lines.length && at < (part + 1) * stretch; at++) {
            result = fold(result, line[at * lines.inner]);
        }
        to[i] = result;
    }
}

// A warp a part, for long contiguous lines.
KERNEL fold_by_warp(float* to, const float* from, Lines lines, Fold fold, u32 parts, u32 stretch) {
    const u32 lane = threadIdx.x % WARP, warps = gridDim.x * (BLOCK / WARP);
    for (u32 i = (blockIdx.x * BLOCK + threadIdx.x) / WARP; i < lines.outer * parts; i += warps) {
        const float* line = from + i / parts * lines.length;
        const u32 first = i % parts * stretch;
        float result = fold.start();
        for (u32 at = first + lane; at < lines.length && at < first + stretch; at += WARP) {
            result = fold(result, line[at]);
        }
        result = across_warp(result, fold);
        if (lane == 0) to[i] = result;
    }
}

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

// `LANES` threads share a line: one, or a warp.
template <u32 LANES> INLINE void softmax(float* to, const float* from, Lines lines, u32 is_log) {
    const u32 lane = threadIdx.x % LANES, teams = gridDim.x * (BLOCK / LANES);
    const Fold larger = {MAX};
    for (u32 i = (blockIdx.x * BLOCK + threadIdx.x) / LANES; i < lines.outer * lines.inner; i += teams) {
        const float* x = from + lines.start(i);
        float* y = to + lines.start(i);
        float largest = -INFINITE;
        for (u32 at = lane; at < lines.length; at += LANES) largest = larger(largest, x[at * lines.inner]);
        if (LANES > 1) largest = across_warp(largest, larger);

        float sum = 0.0f;
        for (u32 at = lane; at < lines.length; at += LANES) sum += expf(x[at * lines.inner] - largest);
        if (LANES > 1) sum = across_warp(sum, Sum());

        const float logarithm = logf(sum);
        for (u32 at = lane; at < lines.length; at += LANES) {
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

// Layer norm. A warp takes a row.

#define FOR_EACH_WARP(i, count) \
    for (u32 i = (blockIdx.x * BLOCK + threadIdx.x) / WARP; i < (count); i += gridDim.x * (BLOCK / WARP))
#define FOR_EACH_LANE(at, count) for (u32 at = threadIdx.x % WARP; at < (count); at += WARP)

struct Rows {
    u32 count, width;
    float epsilon;
};

// What takes a row to a mean of 0 and a deviation of 1.
struct Standard {
    float mean, sharpness;

    __device__ Standard(const float* x, Rows rows) {
        float sum = 0.0f, squares = 0.0f;
        FOR_EACH_LANE(at, rows.width) sum += x[at];
        mean = across_warp(sum, Sum()) / rows.width;
        FOR_EACH_LANE(at, rows.width) squares += (x[at] - mean) * (x[at] - mean);
        sharpness = 1.0f / sqrtf(across_warp(squares, Sum()) / rows.width + rows.epsilon);
    }
    __device__ float operator()(float x) const { return (x - mean) * sharpness; }
};

KERNEL layer_norm(float* to, const float* from, const float* weight, const float* bias, Rows rows) {
    FOR_EACH_WARP(row, rows.count) {
        const float* x = from + row * rows.width;
        const Standard standard(x, rows);
        FOR_EACH_LANE(at, rows.width) to[row * rows.width + at] = standard(x[at]) * weight[at] + bias[at];
    }
}

KERNEL layer_norm_gradient(float* to, const float* gradient, const float* from, const float* weight, Rows rows) {
    FOR_EACH_WARP(row, rows.count) {
        const float *x = from + row * rows.width, *given = gradient + row * rows.width;
        const Standard standard(x, rows);
        float level = 0.0f, tilt = 0.0f;
        FOR_EACH_LANE(at, rows.width) {
            level += given[at] * weight[at];
            tilt += given[at] * weight[at] * standard(x[at]);
        }
        level = across_warp(level, Sum()) / rows.width;
        tilt = across_warp(tilt, Sum()) / rows.width;
        FOR_EACH_LANE(at, rows.width) {
            const float explained = standard(x[at]) * tilt + level;
            to[row * rows.width + at] = (given[at] * weight[at] - explained) * standard.sharpness;
        }
    }
}

// A warp takes a group of rows.
KERNEL layer_norm_weight_gradient(float* to, const float* gradient, const float* from, Rows rows, u32 group) {
    FOR_EACH_WARP(i, (rows.count + group - 1) / group) {
        float* sums = to + i * rows.width;
        FOR_EACH_LANE(at, rows.width) sums[at] = 0.0f;
        for (u32 row = i * group; row < rows.count && row < (i + 1) * group; row++) {
            const float *x = from + row * rows.width, *given = gradient + row * rows.width;
            const Standard standard(x, rows);
            FOR_EACH_LANE(at, rows.width) sums[at] += given[at] * standard(x[at]);
        }
    }
}
