// One hidden layer on the flattened input, and a score for each class.

#include <inttypes.h>

#include "kinds/model.h"
#include "sizes.h"

static int64_t width;
static uint32_t classes;

static const tr_key keys[] = {
    {.name = "width", .integer = &width, .fallback = "32", .meaning = "Units in the hidden layer."},
    {0},
};

static bool open_model(const tr_description *data) {
    if (width < 1 || width > UINT32_MAX)
        return tr_fail_key("width", "a layer cannot have %" PRId64 " units", width);
    const tr_field *input = tr_find_field(data, "input", TR_FLOAT32);
    classes = tr_classes(data, "target");
    if (!input || !classes) return false;

    uint32_t features = 1;
    for (size_t axis = 0; axis < input->shape.len; axis++) {
        if (!input->shape.ptr[axis].is_some) return tr_fail("`input` must not vary in size");
        features *= input->shape.ptr[axis].val;
    }
    tr_log(TR_DEBUG, "%" PRIu64 " parameters", count_parameters(features, width, classes));
    return true;
}

// This only describes the computation. The host differentiates it, and runs it natively.
static bool build(tr_graph *graph) {
    tr_node x = tr_flatten(graph, tr_input(graph, "input"));
    x = tr_unary(graph, tr_linear(graph, x, "hidden", width), "relu");
    return tr_output(graph, "output", tr_linear(graph, x, "head", classes));
}

const tr_model model_plugin = {.keys = keys, .open = open_model, .build = build};
