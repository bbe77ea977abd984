// The squared hinge loss: the target's score must lead every other by a margin.

#include <inttypes.h>

#include "hinge.h"
#include "kinds/loss.h"

static double margin;

static const tr_key keys[] = {
    {.name = "margin",
     .number = &margin,
     .fallback = "1.0",
     .meaning = "How far the target's score must lead every other."},
    {0},
};

static bool open_loss(const tr_description *data, tr_objective *objective) {
    if (margin < 0) return tr_fail_key("margin", "it cannot be negative, and is %g", margin);
    if (!tr_find_field(data, "target", TR_INT64)) return false;
    tr_add_term(objective, "loss", 1, "count");
    return true;
}

// Gives sums, and the gradient of the sum: the host divides once the whole batch is in.
static bool compute(const tr_batch *batch, bool want_gradients, tr_loss_value *value) {
    uint32_t classes = tr_size(&batch->tensors, "output", 1);
    tr_shape shape = TR_SHAPE(batch->size, classes);
    const float *scores = tr_floats(&batch->tensors, "output", shape);
    const int64_t *targets = tr_int64s(&batch->tensors, "target", TR_SHAPE(batch->size));
    if (!scores || !targets) return false;

    float *gradient = want_gradients ? tr_add_gradient(value, "loss", "output", shape) : NULL;
    double loss = 0, count = 0;
    for (size_t i = 0; i < batch->size; i++) {
        int64_t target = targets[i];
        if (target == TR_NO_CLASS) continue;
        if (target < 0 || target >= classes)
            return tr_fail("`target` %" PRId64 " is not among %u classes", target, classes);
        float *grads = gradient ? gradient + i * classes : NULL;
        loss += squared_hinge(scores + i * classes, classes, (size_t)target, margin, grads);
        count++;
    }
    tr_add_total(value, "loss", loss);
    tr_add_total(value, "count", count);
    return true;
}

const tr_loss loss_plugin = {.keys = keys, .open = open_loss, .compute = compute};
