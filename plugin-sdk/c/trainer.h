// Helpers for plugins in C. A plugin includes kinds/KIND.h, which includes this.
//
// A function that finds something returns NULL or 0 when it cannot, and has then failed the call
// with a message. A function that adds something copies its arguments, and what it returns belongs
// to the list that it added to.

#ifndef TRAINER_H
#define TRAINER_H

#include "base.h"
#include "config.h"
#include "contract.h"
#include "keyed.h"

// Short names for the types of wit/types.wit. Lists and strings are `{ptr, len}`.

typedef contract_string_t tr_string; // UTF-8, with no NUL at its end.
typedef contract_list_string_t tr_strings;
typedef contract_list_u8_t tr_bytes;
typedef contract_list_u32_t tr_shape;
typedef contract_list_f64_t tr_rates;
typedef trainer_plugin_types_batch_t tr_batch;
typedef trainer_plugin_types_better_t tr_better;
typedef trainer_plugin_types_description_t tr_description;
typedef trainer_plugin_types_dtype_t tr_dtype;
typedef trainer_plugin_types_epoch_t tr_epoch;
typedef trainer_plugin_types_error_t tr_error;
typedef trainer_plugin_types_evaluation_t tr_evaluation;
typedef trainer_plugin_types_field_t tr_field;
typedef trainer_plugin_types_figure_t tr_figure;
typedef trainer_plugin_types_list_figure_t tr_figures;
typedef trainer_plugin_types_group_t tr_group;
typedef trainer_plugin_types_init_t tr_init;
typedef trainer_plugin_types_loss_value_t tr_loss_value;
typedef trainer_plugin_types_mode_t tr_mode;
typedef trainer_plugin_types_objective_t tr_objective;
typedef trainer_plugin_types_observation_t tr_observation;
typedef trainer_plugin_types_progress_t tr_progress;
typedef trainer_plugin_types_request_t tr_request;
typedef trainer_plugin_types_role_t tr_role;
typedef trainer_plugin_types_sample_t tr_sample;
typedef trainer_plugin_types_tensor_t tr_tensor;
typedef trainer_plugin_types_tensor_type_t tr_tensor_type;
typedef trainer_plugin_types_list_tuple2_string_tensor_t tr_tensors;

enum {
    TR_FLOAT32 = TRAINER_PLUGIN_TYPES_DTYPE_FLOAT32,
    TR_INT64 = TRAINER_PLUGIN_TYPES_DTYPE_INT64,
    TR_UINT8 = TRAINER_PLUGIN_TYPES_DTYPE_UINT8,

    TR_TRAIN = TRAINER_PLUGIN_TYPES_MODE_TRAIN,
    TR_EVALUATE = TRAINER_PLUGIN_TYPES_MODE_EVALUATE,
    TR_PREDICT = TRAINER_PLUGIN_TYPES_MODE_PREDICT,

    TR_WHEN_HIGHER = TRAINER_PLUGIN_TYPES_BETTER_WHEN_HIGHER,
    TR_WHEN_LOWER = TRAINER_PLUGIN_TYPES_BETTER_WHEN_LOWER,

    TR_DEBUG = TRAINER_PLUGIN_HOST_LEVEL_DEBUG,
    TR_INFO = TRAINER_PLUGIN_HOST_LEVEL_INFO,
    TR_WARN = TRAINER_PLUGIN_HOST_LEVEL_WARN,

    // The target of a sample that has no class.
    TR_NO_CLASS = -100,
};

// A shape that lasts to the end of the enclosing block.
#define TR_SHAPE(...)                                                                              \
    ((tr_shape){(uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t)})
#define TR_SCALAR ((tr_shape){0})
// In the shape of a field: a size that differs between samples.
#define TR_VARIES UINT32_MAX

// Text: text.c

// A new string for the host. Bytes that are not UTF-8 become `?`.
tr_string tr_text(const char *format, ...) TR_PRINTF(1);
// A copy with a NUL at its end, for the caller to free.
char *tr_c_string(tr_string string);
bool tr_equals(tr_string string, const char *text);
void tr_log(trainer_plugin_host_level_t level, const char *format, ...) TR_PRINTF(2);

// The tensors of a sample, a batch or an observation: tensors.c

size_t tr_count(tr_shape shape);
bool tr_has(const tr_tensors *tensors, const char *name);
tr_tensor *tr_find_tensor(const tr_tensors *tensors, const char *name, tr_dtype dtype);
uint32_t tr_size(const tr_tensors *tensors, const char *name, size_t axis);

// The elements of a tensor that must have exactly this type and shape.
float *tr_floats(const tr_tensors *tensors, const char *name, tr_shape shape);
int64_t *tr_int64s(const tr_tensors *tensors, const char *name, tr_shape shape);
uint8_t *tr_uint8s(const tr_tensors *tensors, const char *name, tr_shape shape);

// The elements, all 0, of a new tensor. It replaces any of that name.
float *tr_add_floats(tr_tensors *tensors, const char *name, tr_shape shape);
int64_t *tr_add_int64s(tr_tensors *tensors, const char *name, tr_shape shape);
uint8_t *tr_add_uint8s(tr_tensors *tensors, const char *name, tr_shape shape);

// A new tensor of zeros, to be put in a result.
tr_tensor tr_zeros(tr_dtype dtype, tr_shape shape);
const char *tr_dtype_name(tr_dtype dtype);

// Descriptions: fields.c

tr_field *tr_find_field(const tr_description *data, const char *name, tr_dtype dtype);
// The number of classes of a field that holds one class a sample.
uint32_t tr_classes(const tr_description *data, const char *name);
// The pointer is good until the next field is added.
tr_field *tr_add_field(tr_description *data, const char *name, tr_dtype dtype, tr_shape shape);
// A field of one class a sample.
void tr_add_class_field(tr_description *data, const char *name, char *const *classes, size_t count);

// Objectives, loss values, metrics and saved state: results.c

// Minimises `weight * total(name) / total(per)`.
void tr_add_term(tr_objective *objective, const char *name, float weight, const char *per);
// Reports `total(name) / total(per)`.
void tr_add_ratio(tr_objective *objective, const char *name, const char *per, tr_better better);
void tr_add_total(tr_loss_value *value, const char *name, double total);
// The elements, all 0, of the gradient of a term's total with respect to a model output.
float *tr_add_gradient(tr_loss_value *value, const char *term, const char *output, tr_shape shape);

void tr_add_figure(tr_figures *figures, const char *name, double value, tr_better better);
const tr_figure *tr_find_figure(const tr_figures *figures, const char *name);

// For state that is one object with no pointers.
bool tr_save(tr_bytes *saved, const void *state, size_t size);
bool tr_restore(const tr_bytes *saved, void *state, size_t size);

// Graphs: graph.c
//
// These are safe to call after one has failed, so a graph needs no check before its last line.

typedef uint32_t tr_node;

typedef struct {
    const tr_string *name;
    const tr_tensor_type *type;
} tr_offer;

typedef struct {
    tr_mode mode;
    // Push to this for what has no helper, such as `updates`.
    trainer_plugin_types_graph_t built;

    // The builder's own: the type of each node, and what the host offers as inputs.
    trainer_plugin_shapes_list_tensor_type_t types;
    TR_LIST(tr_offer) offers;
} tr_graph;

#define TR_NODES(...) TR_SHAPE(__VA_ARGS__)
#define TR_CONSTANT(value) ((tr_init){TRAINER_PLUGIN_TYPES_INIT_CONSTANT, {.constant = (value)}})
#define TR_UNIFORM(low, high)                                                                      \
    ((tr_init){TRAINER_PLUGIN_TYPES_INIT_UNIFORM, {.uniform = {(low), (high)}}})
#define TR_NORMAL(mean, deviation)                                                                 \
    ((tr_init){TRAINER_PLUGIN_TYPES_INIT_NORMAL, {.normal = {(mean), (deviation)}}})

tr_node tr_input(tr_graph *graph, const char *name);
// A name used twice is one variable. The graph takes over any list or string in `init`.
tr_node tr_parameter(tr_graph *graph, const char *name, tr_shape shape, tr_init init);
tr_node tr_scalar(tr_graph *graph, float value);
// Any operation, by its JSON. The host checks it, and works out its shape.
tr_node tr_op(tr_graph *graph, contract_list_u32_t inputs, const char *format, ...) TR_PRINTF(3);
// "relu", "tanh", "exp" and so on.
tr_node tr_unary(tr_graph *graph, tr_node x, const char *function);
// "add", "sub", "mul" and so on.
tr_node tr_binary(tr_graph *graph, tr_node x, const char *function, tr_node y);
// [batch, ..] becomes [batch, features].
tr_node tr_flatten(tr_graph *graph, tr_node x);
// PyTorch's `nn.Linear`, with its initial values for `NAME.weight` and `NAME.bias`.
tr_node tr_linear(tr_graph *graph, tr_node x, const char *name, uint32_t outputs);
// A negative axis counts from the end.
uint32_t tr_node_size(const tr_graph *graph, tr_node x, int axis);
// False if any step so far has failed.
bool tr_output(tr_graph *graph, const char *name, tr_node x);

// For the headers in kinds/.

// Takes over a string from the heap.
tr_string tr_adopt(char *text);
// As `tr_parse`, and frees `config`.
bool tr_configure(const tr_key *keys, tr_string *config);
// Ends a call: true if it went well, or else false with `error` filled in.
bool tr_reply(bool ok, tr_error *error);
// As `tr_reply`, for a call that builds a graph. The builder is freed.
bool tr_reply_graph(bool ok, tr_graph *graph, trainer_plugin_types_graph_t *built, tr_error *error);

#endif
