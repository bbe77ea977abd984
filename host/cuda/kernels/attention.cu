// What lies between attention's matmuls: each takes a warp a row of scores, and works in place.

struct Scores {
    u32 rows, queries, keys, is_causal;
    float scale;

    __device__ u32 visible(u32 row) const { return is_causal ? min(row % queries + 1, keys) : keys; }
};

struct Larger {
    __device__ float operator()(float a, float b) const { return maximum(a, b); }
};

#define FOR_EACH_ROW(row, count) \
    for (u32 row = (blockIdx.x * BLOCK + threadIdx.x) / WARP; row < (count); row += gridDim.x * (BLOCK / WARP))

// Scales, masks and normalizes.
KERNEL attention_weights(float* all, Scores scores) {
    const u32 lane = threadIdx.x % WARP;
    FOR_EACH_ROW(row, scores.rows) {
        float* line = all + row * scores.keys;
        const u32 visible = scores.visible(row);
        float largest = -INFINITE, sum = 0.0f;
        for (u32 at = lane; at < visible; at += WARP) largest = maximum(largest, line[at]);
        largest = across_warp(largest, Larger());
        for (u32 at = lane; at < visible; at += WARP) sum += line[at] = expf((line[at] - largest) * scores.scale);
        sum = across_warp(sum, Sum());
        for (u32 at = lane; at < scores.keys; at += WARP) line[at] = at < visible ? line[at] / sum : 0.0f;
    }
}

// Turns the gradient of the weights into that of the unscaled scores.
KERNEL attention_slopes(float* all, const float* all_weights, Scores scores) {
    const u32 lane = threadIdx.x % WARP;
    FOR_EACH_ROW(row, scores.rows) {
        float* slopes = all + row * scores.keys;
        const float* weights = all_weights + row * scores.keys;
        float mean = 0.0f;
        for (u32 at = lane; at < scores.keys; at += WARP) mean += weights[at] * slopes[at];
        mean = across_warp(mean, Sum());
        for (u32 at = lane; at < scores.keys; at += WARP) slopes[at] = weights[at] * (slopes[at] - mean) * scores.scale;
    }
}
