// Layer norm and RMS norm. A warp takes a row.

#define FOR_EACH_PACK(at) for (u32 at = threadIdx.x % WARP * LANES; at < rows.width; at += WARP * LANES)

// As `Rows::GROUP`.
#define GROUP 32

struct Rows {
    u32 count, width, is_centred, has_addend;
    float epsilon;
};

// What takes a row to a deviation of 1, and for layer norm to a mean of 0.
struct Standard {
    float mean, sharpness;

    __device__ float operator()(float x) const { return (x - mean) * sharpness; }
};

INLINE Standard standard_of(const ELEMENT* row, Rows rows) {
    float mean = 0.0f, squares = 0.0f;
    if (rows.is_centred) {
        FOR_EACH_PACK(at) {
            const Floats x = load(row + at);
            FOR_EACH_LANE(lane) mean += x[lane];
        }
        mean = across_warp(mean, Sum()) / rows.width;
    }
    FOR_EACH_PACK(at) {
        const Floats x = load(row + at);
        FOR_EACH_LANE(lane) squares += (x[lane] - mean) * (x[lane] - mean);
    }
    return {mean, 1.0f / sqrtf(across_warp(squares, Sum()) / rows.width + rows.epsilon)};
}

// The addend is the bias.
KERNEL layer_norm(ELEMENT* to, const ELEMENT* from, const float* weight, const float* bias, Rows rows) {
    const u32 warps = gridDim.x * (BLOCK / WARP);
    for (u32 row = (blockIdx.x * BLOCK + threadIdx.x) / WARP; row < rows.count; row += warps) {
        const Standard standard = standard_of(from + row * rows.width, rows);
        FOR_EACH_PACK(at) {
            const Floats x = load(from + row * rows.width + at), gain = load(weight + at);
            Floats y = rows.has_addend ? load(bias + at) : repeated(0.0f);
            FOR_EACH_LANE(lane) y[lane] += standard(x[lane]) * gain[lane];
            store(to + row * rows.width + at, y);
        }
    }
}

// A block takes a group of rows: first row by row, and then, from the cache, column by column.
KERNEL layer_norm_gradient(ELEMENT* to, float* sums, const ELEMENT* gradient, const ELEMENT* from,
                           const float* weight, const ELEMENT* addend, Rows rows) {
    __shared__ Standard standards[GROUP];
    const u32 first = blockIdx.x * GROUP, count = min(rows.count - first, (u32)GROUP);
    for (u32 nth = threadIdx.x / WARP; nth < count; nth += BLOCK / WARP) {
        const u32 start = (first + nth) * rows.width;
        const Standard standard = standard_of(from + start, rows);
        if (threadIdx.x % WARP == 0) standards[nth] = standard;
        float level = 0.0f, tilt = 0.0f;
        FOR_EACH_PACK(at) {
            const Floats x = load(from + start + at), given = load(gradient + start + at), gain = load(weight + at);
            FOR_EACH_LANE(lane) {
                level += given[lane] * gain[lane];
                tilt += given[lane] * gain[lane] * standard(x[lane]);
            }
        }
        level = rows.is_centred ? across_warp(level, Sum()) / rows.width : 0.0f;
        tilt = across_warp(tilt, Sum()) / rows.width;
        FOR_EACH_PACK(at) {
            const Floats x = load(from + start + at), given = load(gradient + start + at), gain = load(weight + at);
            Floats slope = rows.has_addend ? load(addend + start + at) : repeated(0.0f);
            FOR_EACH_LANE(lane) {
                const float explained = standard(x[lane]) * tilt + level;
                slope[lane] += (given[lane] * gain[lane] - explained) * standard.sharpness;
            }
            store(to + start + at, slope);
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x * LANES; at < rows.width; at += BLOCK * LANES) {
        Floats of_weight = repeated(0.0f), of_bias = of_weight;
        for (u32 nth = 0; nth < count; nth++) {
            const u32 place = (first + nth) * rows.width + at;
            const Floats x = load(from + place), given = load(gradient + place);
            FOR_EACH_LANE(lane) {
                of_weight[lane] += given[lane] * standards[nth](x[lane]);
                of_bias[lane] += given[lane];
            }
        }
        store(sums + 2 * blockIdx.x * rows.width + at, of_weight);
        store(sums + (2 * blockIdx.x + 1) * rows.width + at, of_bias);
    }
}
