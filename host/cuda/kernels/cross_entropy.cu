// Cross-entropy of logits. A block takes a row, and reads it once to sum it up, and once more to turn
// it into its gradient.

#define FOR_EACH_PACK(at) for (u32 at = threadIdx.x * LANES; at < logits.width; at += BLOCK * LANES)

struct Logits {
    u32 rows, width, classes;
};

struct Smaller {
    __device__ u32 operator()(u32 a, u32 b) const { return min(a, b); }
};

// Writes the row's results, and gives the logarithm of the sum of its exponentials, in two parts.
INLINE Pack<float, 2> sum_up(float* pair, i64* winner, const ELEMENT* row, i64 target, Logits logits, BadIndex* bad_index) {
    // The total is of exponentials about the largest so far, which must be finite.
    const float lowest = -3.402823466e38f;
    float top = -INFINITE, total = 0.0f, sum = 0.0f;
    u32 first = 0xffffffffu;
    FOR_EACH_PACK(at) {
        const Floats x = load(row + at);
        const float before = maximum(top, lowest);
        FOR_EACH_LANE(lane) {
            const bool wins = x[lane] > top || (x[lane] != x[lane] && top == top) || first == 0xffffffffu;
            if (at + lane < logits.classes && wins) top = x[lane], first = at + lane;
        }
        total *= expf(before - maximum(top, lowest));
        FOR_EACH_LANE(lane) {
            if (at + lane < logits.classes) total += expf(x[lane] - maximum(top, lowest)), sum += x[lane];
        }
    }
    const float picked = is_bad(target, logits.classes, bad_index) ? 0.0f : (float)row[target];
    const float largest = across_block(top, Larger());
    first = across_block(top == largest || top != top ? first : 0xffffffffu, Smaller());
    const float logarithm = logf(across_block(total * expf(top - largest), Sum()));
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) {
        pair[0] = picked - largest - logarithm;
        pair[1] = sum - logits.classes * (largest + logarithm);
        *winner = first;
    }
    return {{largest, logarithm}};
}

KERNEL cross_entropy(float* pairs, i64* winners, const ELEMENT* all, const i64* targets, Logits logits,
                     BadIndex* bad_index) {
    const u32 nth = blockIdx.x;
    sum_up(pairs + 2 * nth, winners + nth, all + nth * logits.width, targets[nth], logits, bad_index);
}

KERNEL cross_entropy_gradient(ELEMENT* all, float* pairs, i64* winners, const i64* targets, const float* given,
                              Logits logits, BadIndex* bad_index) {
    const u32 nth = blockIdx.x;
    ELEMENT* row = all + nth * logits.width;
    const Pack<float, 2> shift = sum_up(pairs + 2 * nth, winners + nth, row, targets[nth], logits, bad_index);
    const float of_target = given[2 * nth], of_all = given[2 * nth + 1];
    FOR_EACH_PACK(at) {
        Floats x = load(row + at);
        FOR_EACH_LANE(lane) {
            const float chance = expf(x[lane] - shift[0] - shift[1]);
            const float slope = of_all - chance * (of_target + logits.classes * of_all);
            x[lane] = at + lane >= logits.classes ? 0.0f : at + lane == targets[nth] ? slope + of_target : slope;
        }
        store(row + at, x);
    }
}
