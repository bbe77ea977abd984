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
    if (!input) return false;
    for (size_t axis = 0; axis < input->shape.len; axis++)
        if (!input->shape.ptr[axis].is_some) return tr_fail("`input` must not vary in size");
    classes = tr_classes(data, "target");
    return classes > 0;
}

// This only describes the computation. The host differentiates it, and runs it natively.
static bool build(tr_graph *graph) {
    tr_node x = tr_flatten(graph, tr_input(graph, "input"));
    uint64_t parameters = count_parameters(tr_node_size(graph, x, 1), (uint32_t)width, classes);
    tr_log(TR_DEBUG, "%" PRIu64 " parameters", parameters);

    x = tr_unary(graph, tr_linear(graph, x, "hidden", (uint32_t)width), "relu");
    return tr_output(graph, "output", tr_linear(graph, x, "head", classes));
}

const tr_model model_plugin = {.keys = keys, .open = open_model, .build = build};
