// A loss, a transform and a scheduler. Each is correct, but for the mistake that `mistake` names.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kinds/loss.h"
#include "kinds/scheduler.h"
#include "kinds/transform.h"

static char *mistake;

static const tr_key keys[] = {
    {.name = "mistake", .string = &mistake, .fallback = "\"\"", .meaning = "The mistake to make."},
    {0},
};

static bool makes(const char *name) { return strcmp(mistake, name) == 0; }

// Cross-entropy.

static bool open_loss(const tr_description *data, tr_objective *objective) {
    (void)objective;
    return tr_classes(data, "target") > 0;
}

static bool compute(const tr_batch *batch, bool want_gradients, tr_loss_value *value) {
    uint32_t classes = tr_size(&batch->tensors, "output", 1);
    tr_shape shape = TR_SHAPE(batch->size, classes);
    const float *output = tr_floats(&batch->tensors, "output", shape);
    const int64_t *targets = tr_int64s(&batch->tensors, "target", TR_SHAPE(batch->size));
    if (!output || !targets) return false;

    float *gradient = want_gradients ? tr_add_gradient(value, "loss", "output", shape) : NULL;
    double loss = 0, count = 0;
    for (size_t i = 0; i < batch->size; i++) {
        int64_t target = targets[i];
        // `break` stands in for `continue`, so an ignored target ends the micro-batch.
        if (target == TR_NO_CLASS && makes("stops-at-ignored")) break;
        if (target == TR_NO_CLASS) continue;
        if (target < 0 || target >= classes) return tr_fail("a target has no logit");

        const float *logits = output + i * classes;
        // The maximum starts at 0, so `exp` underflows when every logit is far below it.
        float top = makes("max-from-zero") ? 0 : -INFINITY, sum = 0;
        for (uint32_t c = 0; c < classes; c++) top = fmaxf(top, logits[c]);
        for (uint32_t c = 0; c < classes; c++) sum += expf(logits[c] - top);
        loss += log(sum) + top - logits[target];
        count++;
        for (uint32_t c = 0; gradient && c < classes; c++)
            gradient[i * classes + c] = expf(logits[c] - top) / sum - (c == target);
    }
    tr_add_total(value, "loss", loss);
    tr_add_total(value, "count", count);
    return true;
}

const tr_loss loss_plugin = {.keys = keys, .open = open_loss, .compute = compute};

// A signed square root of `input`, with noise.

static bool open_transform(tr_description *data) {
    return tr_find_field(data, "input", TR_FLOAT32) != NULL;
}

static bool map_sample(tr_sample *sample, uint64_t key) {
    tr_tensor *input = tr_find_tensor(&sample->tensors, "input", TR_FLOAT32);
    if (!input) return false;
    float *values = input->elements.val.float32.ptr;
    for (size_t i = 0, count = tr_count(input->shape); i < count; i++) {
        // The root is of the value, not of its size.
        float size = makes("root-of-negative") ? values[i] : fabsf(values[i]);
        // The noise comes from `rand`, not from the key.
        float noise = makes("libc-rand") ? (float)rand() / (float)RAND_MAX : tr_uniform(key, i);
        values[i] = copysignf(sqrtf(size), values[i]) + 0.1f * (noise - 0.5f);
    }
    return true;
}

const tr_transform transform_plugin = {
    .keys = keys, .open = open_transform, .map_sample = map_sample};

// Cosine annealing with warm restarts, each period twice the one before.

typedef struct {
    uint64_t start, period;
} cycle;

static cycle state = {.period = 40};

static bool decide(const tr_progress *progress, tr_rates rates, bool *stop) {
    (void)stop;
    while (progress->step >= state.start + state.period) {
        state.start += state.period;
        state.period *= 2;
    }
    double done = (double)(progress->step - state.start) / (double)state.period;
    // The cosine is not lifted into [0, 1], so half of each period has negative rates.
    double factor = makes("bare-cosine") ? cos(M_PI * done) : (1 + cos(M_PI * done)) / 2;
    for (size_t i = 0; i < rates.len; i++) rates.ptr[i] *= factor;
    return true;
}

// The size is that of a pointer to the state, so the period is left out.
static size_t state_size(void) { return makes("sizeof-pointer") ? sizeof &state : sizeof state; }
static bool save(tr_bytes *saved) { return tr_save(saved, &state, state_size()); }
static bool restore(const tr_bytes *saved) { return tr_restore(saved, &state, state_size()); }

const tr_scheduler scheduler_plugin = {
    .keys = keys, .decide = decide, .save = save, .restore = restore};
