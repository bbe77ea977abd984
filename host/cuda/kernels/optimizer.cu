// Commits a step without the host: `measure`, `decide`, then `descend` and `move_buffers`, which
// change nothing unless the step is finite. The arithmetic is the CPU's.

// A block's part of one parameter.
struct Piece {
    u64 gradient, state, flag;
    double decay;
    u32 length, parameter, group, padding;
};

// A gradient sum, and the total that divides it.
struct Share {
    u64 offset, total;
};

// A block's part of one buffer.
struct Move {
    u64 state, source, weight;
    u32 length, rule;
    float momentum;
    u32 padding;
};

enum { AVERAGE, FOLLOW, COUNT };
enum { PLAIN, MOMENTUM, NESTEROV, ADAM, ADAMW };

struct Rule {
    // For SGD the betas are the momentum and the dampening.
    double betas[2], eps, clip_norm, clip_value;
    u32 method, padding;
};

struct Verdict {
    double norm;
    float scale;
    u32 applied;
};

INLINE float gradient_at(const float* sums, const Share* shares, u32 count, u64 at) {
    float gradient = 0.0f;
    for (u32 nth = 0; nth < count; nth++) {
        const float total = sums[shares[nth].total];
        if (total != 0.0f) gradient += sums[shares[nth].offset + at] * (1.0f / total);
    }
    return gradient;
}

// In double precision the norm is finite exactly if every element is.
KERNEL measure(double* squares, const float* sums, const Piece* pieces, const Share* shares, u32 share_count) {
    const Piece piece = pieces[blockIdx.x];
    double sum = 0.0;
    for (u32 at = threadIdx.x; at < piece.length; at += BLOCK) {
        const double gradient = gradient_at(sums, shares, share_count, piece.gradient + at);
        sum += gradient * gradient;
    }
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

// One block. `rest` is all of the gradient buffer that is not a gradient, and `flags` a part of
// that.
KERNEL decide(Verdict* verdict, u64* steps, const double* squares, u32 pieces, const float* rest,
              u32 rest_count, const float* flags, u32 parameters, Rule rule) {
    __shared__ u32 is_spoilt;
    if (threadIdx.x == 0) is_spoilt = 0;
    __syncthreads();
    for (u32 at = threadIdx.x; at < rest_count; at += BLOCK) {
        if (!is_finite(rest[at])) is_spoilt = 1;
    }
    double sum = 0.0;
    for (u32 at = threadIdx.x; at < pieces; at += BLOCK) sum += squares[at];
    const double norm = sqrt(across_block(sum, Sum()));

    const bool applied = !is_spoilt && norm < (double)INFINITE;
    for (u32 at = threadIdx.x; applied && at < parameters; at += BLOCK) steps[at] += flags[at] > 0.0f;
    if (threadIdx.x == 0) {
        const double scale = rule.clip_norm / (norm + 1e-6);
        *verdict = Verdict{norm, (float)(scale < 1.0 ? scale : 1.0), applied};
    }
}

// Smaller moments become zero, as on the CPU.
INLINE float flushed(float moment) { return fabsf(moment) < 1e-30f ? 0.0f : moment; }

KERNEL descend(float* state, float* first, float* second, const u64* steps, const float* sums,
               const Piece* pieces, const Share* shares, u32 share_count, const double* rates,
               const Verdict* verdict, Rule rule) {
    const Piece piece = pieces[blockIdx.x];
    if (!verdict->applied || sums[piece.flag] <= 0.0f) return;

    const double step = (double)steps[piece.parameter], given = rates[piece.group];
    const bool is_adam = rule.method >= ADAM;
    const float rate = (float)(is_adam ? given / (1.0 - pow(rule.betas[0], step)) : given);
    const float correction = is_adam ? (float)(1.0 / sqrt(1.0 - pow(rule.betas[1], step))) : 1.0f;
    const float shrink = rule.method == ADAMW ? (float)(1.0 - given * piece.decay) : 1.0f;
    const float decay = rule.method == ADAMW ? 0.0f : (float)piece.decay;
    const float betas[2] = {(float)rule.betas[0], (float)rule.betas[1]};
    const float gains[2] = {(float)(1.0 - rule.betas[0]), (float)(1.0 - rule.betas[1])};
    const float scale = verdict->scale, limit = (float)rule.clip_value, eps = (float)rule.eps;

    for (u32 nth = threadIdx.x; nth < piece.length; nth += BLOCK) {
        const u64 at = piece.gradient + nth;
        const float value = state[piece.state + nth];
        const float scaled = gradient_at(sums, shares, share_count, at) * scale;
        const float slope = (fabsf(scaled) > limit ? copysignf(limit, scaled) : scaled) + decay * value;
        float direction = slope;
        if (is_adam) {
            const float mean = first[at] + gains[0] * (slope - first[at]);
            const float square = betas[1] * second[at] + gains[1] * slope * slope;
            direction = mean / (sqrtf(square) * correction + eps);
            first[at] = flushed(mean);
            second[at] = flushed(square);
        } else if (rule.method != PLAIN) {
            const float moved = betas[0] * first[at] + (step == 1.0 ? 1.0f : gains[1]) * slope;
            direction = rule.method == NESTEROV ? slope + betas[0] * moved : moved;
            first[at] = flushed(moved);
        }
        state[piece.state + nth] = value * shrink - rate * direction;
    }
}

// No buffer of one launch follows another of that launch.
KERNEL move_buffers(float* state, const float* sums, const Move* moves, const Verdict* verdict) {
    const Move move = moves[blockIdx.x];
    const float weight = move.rule == AVERAGE ? sums[move.weight] : 1.0f;
    if (!verdict->applied || !(weight > 0.0f)) return;
    const float* source = (move.rule == AVERAGE ? sums : state) + move.source;
    for (u32 at = threadIdx.x; at < move.length; at += BLOCK) {
        float& value = state[move.state + at];
        value += move.rule == COUNT ? 1.0f : move.momentum * (source[at] / weight - value);
    }
}
