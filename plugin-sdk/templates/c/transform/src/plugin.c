// Adds normal noise to `input`.

#include "kinds/transform.h"
#include "noise.h"

static double deviation;

static const tr_key keys[] = {
    {.name = "deviation",
     .number = &deviation,
     .fallback = "0.1",
     .meaning = "The standard deviation of the noise."},
    {0},
};

static bool open_transform(tr_description *data) {
    if (deviation < 0)
        return tr_fail_key("deviation", "it cannot be negative, and is %g", deviation);
    return tr_find_field(data, "input", TR_FLOAT32) != NULL;
}

// The noise follows from `key` alone, so that a run can be repeated.
static bool map_sample(tr_sample *sample, uint64_t key) {
    tr_tensor *input = tr_find_tensor(&sample->tensors, "input", TR_FLOAT32);
    if (!input) return false;
    float *values = input->elements.val.float32.ptr;
    add_noise(values, tr_count(input->shape), (float)deviation, tr_normal, key);
    return true;
}

const tr_transform transform_plugin = {
    .keys = keys, .open = open_transform, .map_sample = map_sample};
