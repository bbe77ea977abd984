// Top-k and non-maximum suppression.

struct Ranking {
    u32 rows, length, count, largest;

    // The least key comes first. It ends in the index, so no two are equal, and any sort is stable.
    __device__ u64 key(const float* row, u32 index) const {
        const float value = row[index];
        const u32 bits = value == 0.0f ? 0 : __float_as_uint(value);
        const u32 rising = value != value ? ~0u : value < 0.0f ? ~bits : bits | 1u << 31;
        return (u64)(largest ? ~rising : rising) << 32 | index;
    }

    // Of the keys at `first`, and at every `step` after it.
    __device__ u32 count_below(u64 bound, const float* row, u32 first, u32 step) const {
        u32 below = 0;
        for (u32 at = first; at < length; at += step) below += key(row, at) < bound;
        return below;
    }
};

// For short rows: each value counts those that come before it.
KERNEL top_k_by_thread(i64* to, const float* from, Ranking ranking) {
    FOR_EACH(i, ranking.rows * ranking.length) {
        const u32 nth = i / ranking.length, index = i % ranking.length;
        const float* row = from + nth * ranking.length;
        const u32 place = ranking.count_below(ranking.key(row, index), row, 0, 1);
        if (place < ranking.count) to[nth * ranking.count + place] = index;
    }
}

// A bitonic sort by the whole block. Every exchange rises, so `count` need not be a power of two.
INLINE void sort_keys(u64* keys, u32 count) {
    for (u32 half = 1; half < count; half *= 2) {
        for (u32 distance = half; distance > 0; distance /= 2) {
            __syncthreads();
            for (u32 at = threadIdx.x; at < count; at += BLOCK) {
                const u32 other = at ^ (distance == half ? 2 * half - 1 : distance);
                if (other < at || other >= count) continue;
                const u64 a = keys[at], b = keys[other];
                if (b < a) keys[at] = b, keys[other] = a;
            }
        }
    }
    __syncthreads();
}

// A block finds the bound on a row's first keys bit by bit, copies those out, and sorts them there.
KERNEL top_k_by_block(u64* to, const float* from, Ranking ranking) {
    __shared__ u32 counts[BLOCK];
    const float* row = from + blockIdx.x * ranking.length;
    u64* keys = to + blockIdx.x * ranking.count;

    u64 bound = ranking.count == ranking.length ? ~0ULL : 0;
    for (u64 bit = bound == 0 ? 1ULL << 63 : 0; bit > 0; bit /= 2) {
        const u32 below = across_block(ranking.count_below(bound | bit, row, threadIdx.x, BLOCK), Sum());
        if (below <= ranking.count) bound |= bit;
        if (below == ranking.count) break;
    }

    counts[threadIdx.x] = ranking.count_below(bound, row, threadIdx.x, BLOCK);
    __syncthreads();
    u32 place = 0;
    for (u32 thread = 0; thread < threadIdx.x; thread++) place += counts[thread];
    for (u32 at = threadIdx.x; at < ranking.length; at += BLOCK) {
        const u64 key = ranking.key(row, at);
        if (key < bound) keys[place++] = key;
    }

    sort_keys(keys, ranking.count);
    for (u32 at = threadIdx.x; at < ranking.count; at += BLOCK) keys[at] = (u32)keys[at];
}

INLINE float area(const float* box) { return (box[2] - box[0]) * (box[3] - box[1]); }

INLINE float intersection_over_union(const float* a, const float* b) {
    const float across = fmaxf(fminf(a[2], b[2]) - fmaxf(a[0], b[0]), 0.0f);
    const float down = fmaxf(fminf(a[3], b[3]) - fmaxf(a[1], b[1]), 0.0f);
    return across * down / (area(a) + area(b) - across * down);
}

// A block takes a row's boxes in order, and each that is still kept drops later ones.
KERNEL nms(u8* to, const float* from, const u8* mask, u32 count, float threshold) {
    const float* boxes = from + 4 * blockIdx.x * count;
    u8* kept = to + blockIdx.x * count;
    for (u32 at = threadIdx.x; at < count; at += BLOCK) kept[at] = mask[blockIdx.x * count + at] != 0;
    __syncthreads();
    for (u32 best = 0; best < count; best++) {
        if (!kept[best]) continue;
        // A thread may still be passing over dropped boxes before this one, and those do not change.
        for (u32 at = best + 1 + threadIdx.x; at < count; at += BLOCK) {
            if (intersection_over_union(boxes + 4 * best, boxes + 4 * at) > threshold) kept[at] = 0;
        }
        __syncthreads();
    }
}
