// What generated kernels are made of: strided loads, and the folds of their results.

// The innermost dimension comes first.
template <u32 AXES>
struct Walk {
    int offset;
    u32 counts[AXES];
    int strides[AXES];

    __device__ int place(u32 nth) const {
        int place = offset;
        _Pragma("unroll") for (u32 axis = 0; axis + 1 < AXES; axis++) {
            place += (int)(nth % counts[axis]) * strides[axis];
            nth /= counts[axis];
        }
        return place + (int)nth * strides[AXES - 1];
    }
};

// For elements that are not side by side, or not aligned. With a stride of 0 it is one load.
template <class To, class T>
INLINE Pack<To, LANES> load_apart(const T* from, int stride) {
    Pack<To, LANES> values;
    FOR_EACH_LANE(lane) values[lane] = from[(int)lane * stride];
    return values;
}

template <class T, class From>
INLINE void store_apart(T* to, const Pack<From, LANES>& values) {
    FOR_EACH_LANE(lane) to[lane] = values[lane];
}

enum Fold { SUM, MAX, MIN };

INLINE float start_of(Fold fold) { return fold == SUM ? 0.0f : fold == MAX ? -INFINITE : INFINITE; }

INLINE float join(Fold fold, float a, float b) {
    return fold == SUM ? a + b : fold == MAX ? maximum(a, b) : minimum(a, b);
}

// Lines of [outer, length, inner], each cut into `parts` of `stretch` steps, which a `team` of
// threads shares. A step takes lanes of one line if `inner` is 1, and else one of each of as many.
struct Folding {
    u32 outer, length, inner, parts, stretch, team;
};

// `body` gives the terms of each fold for the lanes from an element on. A result is [outer, parts,
// inner].
template <u32 N, class Body>
INLINE void fold_lines(Folding f, const Fold (&folds)[N], float* const (&results)[N], Body body) {
    __shared__ float shared[LANES][BLOCK];
    const bool is_along = f.inner == 1;
    const u32 columns = is_along ? 1 : f.inner / LANES, steps = is_along ? f.length / LANES : f.length;
    const u32 teams = BLOCK / f.team, slots = f.outer * f.parts * columns;
    // Neighbouring threads read neighbouring elements.
    const u32 member = is_along ? threadIdx.x % f.team : threadIdx.x / teams;
    const u32 own = is_along ? threadIdx.x / f.team : threadIdx.x % teams;
    for (u32 first = blockIdx.x * teams; first < slots; first += gridDim.x * teams) {
        const u32 slot = first + own, part = slot / columns % f.parts;
        const u32 start = slot / columns / f.parts * f.length * f.inner + slot % columns * LANES;
        const u32 end = slot < slots ? min(steps, (part + 1) * f.stretch) : 0;
        Floats sums[N], terms[N];
        _Pragma("unroll") for (u32 n = 0; n < N; n++) sums[n] = repeated(start_of(folds[n]));
        for (u32 step = part * f.stretch + member; step < end; step += f.team) {
            body(start + step * (is_along ? LANES : f.inner), terms);
            _Pragma("unroll") for (u32 n = 0; n < N; n++) {
                FOR_EACH_LANE(lane) sums[n][lane] = join(folds[n], sums[n][lane], terms[n][lane]);
            }
        }
        _Pragma("unroll") for (u32 n = 0; n < N; n++) {
            __syncthreads();
            FOR_EACH_LANE(lane) shared[lane][threadIdx.x] = sums[n][lane];
            __syncthreads();
            if (member > 0 || slot >= slots) continue;
            float whole = start_of(folds[n]);
            FOR_EACH_LANE(lane) {
                float sum = sums[n][lane];
                for (u32 other = 1; other < f.team; other++) {
                    sum = join(folds[n], sum, shared[lane][threadIdx.x + other * (is_along ? 1 : teams)]);
                }
                whole = join(folds[n], whole, sum);
                if (!is_along) results[n][slot * LANES + lane] = sum;
            }
            if (is_along) results[n][slot] = whole;
        }
    }
}
