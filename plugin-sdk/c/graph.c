#include <math.h>
#include <stdlib.h>

#include "trainer.h"

typedef trainer_plugin_types_node_t definition;

static contract_list_u32_t copy(contract_list_u32_t list) {
    return (contract_list_u32_t){tr_copy(list.ptr, list.len, sizeof *list.ptr), list.len};
}

// Takes over `node` and `type`. A failed graph keeps them too, and they are freed with it.
static tr_node add(tr_graph *graph, definition node, tr_tensor_type type) {
    *TR_PUSH(&graph->built.nodes) = node;
    *TR_PUSH(&graph->types) = type;
    return (tr_node)(graph->types.len - 1);
}

// False once the call has failed, since `x` may then stand for nothing.
static bool usable(const tr_graph *graph, tr_node x) {
    return !tr_failed() && (x < graph->types.len || tr_fail("the graph has no node %u", x));
}

tr_node tr_input(tr_graph *graph, const char *name) {
    for (size_t i = 0; i < graph->offers.len; i++) {
        tr_offer offer = graph->offers.ptr[i];
        if (!tr_equals(*offer.name, name)) continue;
        definition node = {TRAINER_PLUGIN_TYPES_NODE_INPUT, {.input = tr_text("%s", name)}};
        return add(graph, node, (tr_tensor_type){offer.type->dtype, copy(offer.type->shape)});
    }
    tr_fail("there is no input `%s`", name);
    return 0;
}

tr_node tr_parameter(tr_graph *graph, const char *name, tr_shape shape, tr_init init) {
    trainer_plugin_types_variable_t variable = {
        tr_text("%s", name), TRAINER_PLUGIN_TYPES_VARIABLE_KIND_PARAMETER, copy(shape), init};
    definition node = {TRAINER_PLUGIN_TYPES_NODE_VARIABLE, {.variable = variable}};
    return add(graph, node, (tr_tensor_type){TR_FLOAT32, copy(shape)});
}

tr_node tr_scalar(tr_graph *graph, float value) {
    tr_tensor tensor = tr_zeros(TR_FLOAT32, TR_SCALAR);
    *tensor.elements.val.float32.ptr = value;
    definition node = {TRAINER_PLUGIN_TYPES_NODE_CONSTANT, {.constant = tensor}};
    return add(graph, node, (tr_tensor_type){TR_FLOAT32, TR_SCALAR});
}

static tr_tensor_type infer(const tr_graph *graph, tr_string json, contract_list_u32_t inputs) {
    // The shapes in this list are borrowed.
    trainer_plugin_shapes_list_tensor_type_t types = {0};
    for (size_t i = 0; i < inputs.len; i++) *TR_PUSH(&types) = graph->types.ptr[inputs.ptr[i]];
    tr_tensor_type type = {0};
    tr_string reason;
    if (!trainer_plugin_shapes_infer(&json, &types, &type, &reason)) {
        tr_fail("%.*s: %.*s", (int)json.len, json.ptr, (int)reason.len, reason.ptr);
        contract_string_free(&reason);
    }
    free(types.ptr);
    return type;
}

tr_node tr_op(tr_graph *graph, contract_list_u32_t inputs, const char *format, ...) {
    for (size_t i = 0; i < inputs.len; i++)
        if (!usable(graph, inputs.ptr[i])) return 0;
    va_list arguments;
    va_start(arguments, format);
    tr_string json = tr_adopt(tr_vformat(format, arguments));
    va_end(arguments);
    definition node = {TRAINER_PLUGIN_TYPES_NODE_OPERATION, {.operation = {json, copy(inputs)}}};
    return add(graph, node, infer(graph, json, inputs));
}

tr_node tr_unary(tr_graph *graph, tr_node x, const char *function) {
    return tr_op(graph, TR_NODES(x), "{\"op\":\"unary\",\"function\":\"%s\"}", function);
}

tr_node tr_binary(tr_graph *graph, tr_node x, const char *function, tr_node y) {
    return tr_op(graph, TR_NODES(x, y), "{\"op\":\"binary\",\"function\":\"%s\"}", function);
}

uint32_t tr_node_size(const tr_graph *graph, tr_node x, int axis) {
    if (!usable(graph, x)) return 0;
    tr_shape shape = graph->types.ptr[x].shape;
    int rank = (int)shape.len;
    if (axis >= -rank && axis < rank) return shape.ptr[axis < 0 ? axis + rank : axis];
    tr_fail("a value of %d dimensions has no dimension %d", rank, axis);
    return 0;
}

tr_node tr_flatten(tr_graph *graph, tr_node x) {
    uint32_t rows = tr_node_size(graph, x, 0);
    if (tr_failed()) return 0;
    tr_shape shape = graph->types.ptr[x].shape;
    size_t features = tr_count((tr_shape){shape.ptr + 1, shape.len - 1});
    return tr_op(graph, TR_NODES(x), "{\"op\":\"reshape\",\"shape\":[%u,%zu]}", rows, features);
}

tr_node tr_linear(tr_graph *graph, tr_node x, const char *name, uint32_t outputs) {
    uint32_t inputs = tr_node_size(graph, x, -1);
    float bound = 1 / sqrtf(inputs ? (float)inputs : 1);
    tr_init init = TR_UNIFORM(-bound, bound);
    char *weight_name = tr_format("%s.weight", name), *bias_name = tr_format("%s.bias", name);
    tr_node weight = tr_parameter(graph, weight_name, TR_SHAPE(outputs, inputs), init);
    tr_node bias = tr_parameter(graph, bias_name, TR_SHAPE(outputs), init);
    free(weight_name);
    free(bias_name);
    return tr_op(graph, TR_NODES(x, weight, bias), "{\"op\":\"linear\"}");
}

bool tr_output(tr_graph *graph, const char *name, tr_node x) {
    if (!usable(graph, x)) return false;
    *TR_PUSH(&graph->built.outputs) = (contract_tuple2_string_u32_t){tr_text("%s", name), x};
    return true;
}

bool tr_reply_graph(bool ok, tr_graph *graph, trainer_plugin_types_graph_t *built,
                    tr_error *error) {
    trainer_plugin_shapes_list_tensor_type_free(&graph->types);
    free(graph->offers.ptr);
    *built = graph->built;
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_graph_free(built);
    return ok;
}
