// What lies between attention's matmuls: each kernel takes a warp a row of scores, and works in place.

// A block of `rows` for each head of keys. Those of the heads that share it follow each other, and the
// block starts at row `first` of them.
struct Scores {
    u32 count, rows, first, sharing, heads, queries, keys, is_causal;
    u32 mask_kind, allows_empty_rows, mask_offset, mask_strides[4];
    float scale, dropout;
};

enum { NO_MASK, ADDED, REPLACING };

struct Row {
    // Its number among all of the attention's rows, and the keys that it sees.
    u32 nth, visible;
    const float* mask;

    __device__ Row(u32 row, const Scores& s, const float* masks) {
        nth = row / s.rows * s.sharing * s.queries + s.first + row % s.rows;
        const u32 query = nth % s.queries, head = nth / s.queries;
        visible = s.is_causal ? min(query + 1, s.keys) : s.keys;
        const u32* strides = s.mask_strides;
        mask = masks + s.mask_offset + head / s.heads * strides[0] + head % s.heads * strides[1] + query * strides[2];
    }

    __device__ float mask_at(u32 at, const Scores& s) const {
        return s.mask_kind == NO_MASK ? 0.0f : mask[at * s.mask_strides[3]];
    }

    __device__ bool is_replaced(u32 at, const Scores& s) const {
        return s.mask_kind == REPLACING && mask_at(at, s) != 0.0f;
    }

    __device__ float gain(u32 at, const Scores& s, u64 key) const {
        if (s.dropout == 0.0f) return 1.0f;
        return op_uniform(key, nth * s.keys + at) >= s.dropout ? 1.0f / (1.0f - s.dropout) : 0.0f;
    }
};

#define FOR_EACH_ROW(nth) \
    for (u32 nth = (blockIdx.x * BLOCK + threadIdx.x) / WARP; nth < s.count; nth += gridDim.x * (BLOCK / WARP))
#define FOR_EACH_KEY(at, count) for (u32 at = threadIdx.x % WARP; at < (count); at += WARP)

// Scales, masks, normalizes, and drops.
KERNEL attention_weights(float* all, const float* masks, const u64* key, u64 stream, Scores s) {
    FOR_EACH_ROW(nth) {
        const Row row(nth, s, masks);
        float* line = all + nth * s.keys;
        float largest = -INFINITE, sum = 0.0f;
        FOR_EACH_KEY(at, row.visible) {
            line[at] = (row.is_replaced(at, s) ? 0.0f : line[at] * s.scale) + row.mask_at(at, s);
            largest = maximum(largest, line[at]);
        }
        largest = across_warp(largest, Larger());
        FOR_EACH_KEY(at, row.visible) sum += line[at] = expf(line[at] - largest);
        sum = across_warp(sum, Sum());
        const u32 visible = s.allows_empty_rows && largest == -INFINITE ? 0 : row.visible;
        FOR_EACH_KEY(at, s.keys) line[at] = at < visible ? line[at] / sum * row.gain(at, s, key_at(*key, stream)) : 0.0f;
    }
}

// Of weights that are not yet dropped: drops them, and turns the gradient of that into the products'.
KERNEL attention_slopes(float* all, float* all_weights, const float* masks, const u64* key, u64 stream, Scores s) {
    FOR_EACH_ROW(nth) {
        const Row row(nth, s, masks);
        float *slopes = all + nth * s.keys, *weights = all_weights + nth * s.keys;
        float mean = 0.0f;
        FOR_EACH_KEY(at, s.keys) mean += weights[at] * slopes[at] * row.gain(at, s, key_at(*key, stream));
        mean = across_warp(mean, Sum());
        FOR_EACH_KEY(at, s.keys) {
            const float gain = row.gain(at, s, key_at(*key, stream));
            slopes[at] = row.is_replaced(at, s) ? 0.0f : weights[at] * (slopes[at] * gain - mean) * s.scale;
            weights[at] *= gain;
        }
    }
}

// The seed and the offset of cuDNN's dropout, 16 bytes apart.
KERNEL dropout_seed(u64* to, const u64* key, u64 stream) {
    FOR_EACH(i, 1) to[0] = key_at(*key, stream) >> 1, to[2] = 0;
}
