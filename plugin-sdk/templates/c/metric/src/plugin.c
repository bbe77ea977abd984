// How often the model is confident, and how often it is right when it is.

#include "coverage.h"
#include "kinds/metric.h"

static double threshold;
static tally so_far;

static const tr_key keys[] = {
    {.name = "threshold",
     .number = &threshold,
     .fallback = "0.5",
     .meaning = "The least top probability that counts as confident."},
    {0},
};

static bool open_metric(const tr_description *data) {
    (void)data;
    if (threshold < 0 || threshold > 1)
        return tr_fail_key("threshold", "%g is not in [0, 1]", threshold);
    return true;
}

static bool make_records(const tr_batch *batch, tr_strings *records) {
    const tr_tensors *tensors = &batch->tensors;
    uint32_t classes = tr_size(tensors, "output", 1);
    const float *scores = tr_floats(tensors, "output", TR_SHAPE(batch->size, classes));
    // Samples for prediction may have no target.
    const int64_t *targets = NULL;
    if (tr_has(tensors, "target")) targets = tr_int64s(tensors, "target", TR_SHAPE(batch->size));
    if (tr_failed()) return false;
    if (!classes) return tr_fail("`output` scores no classes");

    for (size_t i = 0; i < batch->size; i++) {
        const float *row = scores + i * classes;
        long long target = targets ? targets[i] : TR_NO_CLASS;
        *TR_PUSH(records) = tr_text("{\"class\":%zu,\"probability\":%.17g,\"target\":%lld}",
                                    top_class(row, classes), confidence(row, classes), target);
    }
    return true;
}

static bool fold(const char *record) {
    int64_t predicted, target;
    double probability;
    const tr_key parts[] = {
        {.name = "class", .integer = &predicted},
        {.name = "probability", .number = &probability},
        {.name = "target", .integer = &target},
        {0},
    };
    if (!tr_parse(parts, record)) return false;
    if (target != TR_NO_CLASS) count_sample(&so_far, probability >= threshold, predicted == target);
    return true;
}

static bool finish(tr_figures *figures) {
    tr_add_figure(figures, "coverage", coverage(so_far), TR_WHEN_HIGHER);
    tr_add_figure(figures, "covered_accuracy", covered_accuracy(so_far), TR_WHEN_HIGHER);
    so_far = (tally){0};
    return true;
}

const tr_metric metric_plugin = {
    .keys = keys, .open = open_metric, .records = make_records, .fold = fold, .finish = finish};
