// Commits a step without the host: `measure`, `add_squares`, `decide`, then `descend` and
// `move_buffers`, which change nothing unless the step is finite. The arithmetic is the CPU's.

// A block's part of one parameter.
struct Piece {
    // Offsets in the gradient, and then in the state.
    u64 gradient, values, moments[2], flag;
    // For SGD the betas are the momentum and the dampening.
    double rate_scale, decay, betas[2], eps;
    u32 length, parameter, group, method;
};

// A gradient sum, and the total that divides it, up to `most`.
struct Share {
    u64 offset, total;
    float most;
    u32 padding;
};

// A block's part of one buffer.
struct Move {
    u64 state, source, weight;
    u32 length, rule;
    float momentum;
    // Where the momentum is among the step's rates, unless it is CONSTANT.
    u32 rate;
};

constexpr u32 CONSTANT = ~0u;

enum { AVERAGE, FOLLOW, COUNT };
// A parameter that is PLANNED is stepped by the launches that follow `descend`.
enum { PLAIN, MOMENTUM, NESTEROV, ADAM, ADAMW, PLANNED };

struct Verdict {
    double norm;
    float scale;
    u32 applied;
};

typedef Pack<float, 4> Quad;

INLINE bool is_whole(const float* at, u32 count) { return count >= 4 && (u64)at % sizeof(Quad) == 0; }

// Up to `count` floats, in one load where they are aligned. The rest are zero.
INLINE Quad load_quad(const float* from, u32 count) {
    if (is_whole(from, count)) return *reinterpret_cast<const Quad*>(from);
    Quad values;
    for (u32 lane = 0; lane < 4; lane++) values[lane] = lane < count ? from[lane] : 0.0f;
    return values;
}

INLINE void store_quad(float* to, u32 count, const Quad& values) {
    if (is_whole(to, count)) {
        *reinterpret_cast<Quad*>(to) = values;
        return;
    }
    for (u32 lane = 0; lane < 4; lane++) {
        if (lane < count) to[lane] = values[lane];
    }
}

INLINE Quad gradient_at(const float* sums, const Share* shares, u32 share_count, u64 at, u32 count) {
    Quad gradient = {};
    for (u32 nth = 0; nth < share_count; nth++) {
        const float counted = sums[shares[nth].total], total = counted < shares[nth].most ? counted : shares[nth].most;
        if (total == 0.0f) continue;
        const Quad sum = load_quad(sums + shares[nth].offset + at, count);
        for (u32 lane = 0; lane < 4; lane++) gradient[lane] += sum[lane] * (1.0f / total);
    }
    return gradient;
}

// In double precision the norm is finite exactly if every element is.
KERNEL measure(double* squares, const float* sums, const Piece* pieces, const Share* shares, u32 share_count) {
    const Piece piece = pieces[blockIdx.x];
    double sum = 0.0;
    for (u32 at = 4 * threadIdx.x; at < piece.length; at += 4 * BLOCK) {
        const Quad gradient = gradient_at(sums, shares, share_count, piece.gradient + at, piece.length - at);
        for (u32 lane = 0; lane < 4; lane++) sum += (double)gradient[lane] * gradient[lane];
    }
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// A block for each parameter, whose pieces are `edges[n]..edges[n + 1]`.
KERNEL add_squares(double* by_parameter, const double* by_piece, const u32* edges) {
    double sum = 0.0;
    for (u32 at = edges[blockIdx.x] + threadIdx.x; at < edges[blockIdx.x + 1]; at += BLOCK) sum += by_piece[at];
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) by_parameter[blockIdx.x] = sum;
}

// One block. `rest` is all of the gradient buffer that is not a gradient, and `flags` a part of
// that.
KERNEL decide(Verdict* verdict, u64* steps, const double* squares, u32 square_count, const float* rest,
              u32 rest_count, const float* flags, u32 parameters, double clip_norm) {
    __shared__ u32 is_spoilt;
    if (threadIdx.x == 0) is_spoilt = 0;
    __syncthreads();
    for (u32 at = threadIdx.x; at < rest_count; at += BLOCK) {
        if (!is_finite(rest[at])) is_spoilt = 1;
    }
    __syncthreads();
    // From left to right, as the ranks of a sharded run add them.
    double sum = 0.0;
    for (u32 at = 0; at < square_count; at++) sum += squares[at];
    const double norm = sqrt(sum);
    const bool applied = !is_spoilt && norm < (double)INFINITE;
    for (u32 at = threadIdx.x; applied && at < parameters; at += BLOCK) steps[at] += flags[at] > 0.0f;
    if (threadIdx.x == 0) {
        const double scale = clip_norm / (norm + 1e-6);
        *verdict = Verdict{norm, (float)(scale < 1.0 ? scale : 1.0), applied};
    }
}

// Smaller moments become zero, as on the CPU.
INLINE float flushed(float moment) { return fabsf(moment) < 1e-30f ? 0.0f : moment; }

KERNEL descend(float* state, Quad* coefficients, const u64* steps, const float* sums, const Piece* pieces,
               const Share* shares, u32 share_count, const double* rates, const Verdict* verdict, float limit) {
    const Piece piece = pieces[blockIdx.x];
    const bool applies = verdict->applied && sums[piece.flag] > 0.0f;
    const double step = (double)steps[piece.parameter], given = rates[piece.group] * piece.rate_scale;
    const float scale = verdict->scale, eps = (float)piece.eps;
    const bool is_first = blockIdx.x == 0 || pieces[blockIdx.x - 1].parameter != piece.parameter;
    if (is_first && threadIdx.x == 0) {
        coefficients[piece.parameter] = Quad{{(float)applies, scale, (float)given, (float)step}};
    }
    if (!applies || piece.method == PLANNED) return;

    const bool is_adam = piece.method >= ADAM;
    const float rate = (float)(is_adam ? given / (1.0 - pow(piece.betas[0], step)) : given);
    const float correction = is_adam ? (float)(1.0 / sqrt(1.0 - pow(piece.betas[1], step))) : 1.0f;
    const float shrink = piece.method == ADAMW ? (float)(1.0 - given * piece.decay) : 1.0f;
    const float decay = piece.method == ADAMW ? 0.0f : (float)piece.decay;
    const float betas[2] = {(float)piece.betas[0], (float)piece.betas[1]};
    const float gains[2] = {(float)(1.0 - piece.betas[0]), (float)(1.0 - piece.betas[1])};

    for (u32 at = 4 * threadIdx.x; at < piece.length; at += 4 * BLOCK) {
        const u32 count = piece.length - at;
        // Nothing is touched of a moment that the method lacks.
        const u32 counts[2] = {piece.method == PLAIN ? 0 : count, is_adam ? count : 0};
        float* const places[3] = {state + piece.moments[0] + at, state + piece.moments[1] + at, state + piece.values + at};
        const Quad gradient = gradient_at(sums, shares, share_count, piece.gradient + at, count);
        Quad first = load_quad(places[0], counts[0]), second = load_quad(places[1], counts[1]);
        Quad values = load_quad(places[2], count);
        for (u32 lane = 0; lane < 4; lane++) {
            const float scaled = gradient[lane] * scale;
            const float slope = (fabsf(scaled) > limit ? copysignf(limit, scaled) : scaled) + decay * values[lane];
            float direction = slope;
            if (is_adam) {
                const float mean = first[lane] + gains[0] * (slope - first[lane]);
                const float square = betas[1] * second[lane] + gains[1] * slope * slope;
                direction = mean / (sqrtf(square) * correction + eps);
                first[lane] = flushed(mean);
                second[lane] = flushed(square);
            } else if (piece.method != PLAIN) {
                const float moved = betas[0] * first[lane] + (step == 1.0 ? 1.0f : gains[1]) * slope;
                direction = piece.method == NESTEROV ? slope + betas[0] * moved : moved;
                first[lane] = flushed(moved);
            }
            values[lane] = values[lane] * shrink - rate * direction;
        }
        store_quad(places[0], counts[0], first);
        store_quad(places[1], counts[1], second);
        store_quad(places[2], count, values);
    }
}

// No buffer of one launch follows another of that launch.
KERNEL move_buffers(float* state, const float* sums, const Move* moves, const double* rates,
                    const Verdict* verdict) {
    const Move move = moves[blockIdx.x];
    const float weight = move.rule == AVERAGE ? sums[move.weight] : 1.0f;
    if (!verdict->applied || !(weight > 0.0f)) return;
    const float* source = (move.rule == AVERAGE ? sums : state) + move.source;
    const float momentum = move.rate == CONSTANT ? move.momentum : (float)rates[move.rate];
    for (u32 at = threadIdx.x; at < move.length; at += BLOCK) {
        float& value = state[move.state + at];
        value += move.rule == COUNT ? 1.0f : momentum * (source[at] / weight - value);
    }
}
