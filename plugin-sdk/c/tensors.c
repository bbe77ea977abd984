#include <stdlib.h>
#include <string.h>

#include "trainer.h"

const char *tr_dtype_name(tr_dtype dtype) {
    return dtype == TR_FLOAT32 ? "float32" : dtype == TR_INT64 ? "int64" : "uint8";
}

size_t tr_count(tr_shape shape) {
    size_t count = 1;
    // A count that cannot be allocated is safer than one that has wrapped round.
    for (size_t i = 0; i < shape.len; i++)
        if (__builtin_mul_overflow(count, shape.ptr[i], &count)) count = SIZE_MAX;
    return count;
}

static tr_tensor *look_up(const tr_tensors *tensors, const char *name) {
    for (size_t i = 0; i < tensors->len; i++)
        if (tr_equals(tensors->ptr[i].f0, name)) return &tensors->ptr[i].f1;
    return NULL;
}

bool tr_has(const tr_tensors *tensors, const char *name) { return look_up(tensors, name) != NULL; }

static tr_tensor *find(const tr_tensors *tensors, const char *name) {
    tr_tensor *tensor = look_up(tensors, name);
    if (!tensor) tr_fail("there is no tensor `%s`", name);
    return tensor;
}

tr_tensor *tr_find_tensor(const tr_tensors *tensors, const char *name, tr_dtype dtype) {
    tr_tensor *tensor = find(tensors, name);
    // The cases of `elements` are in the order of `dtype`.
    if (!tensor || tensor->elements.tag == dtype) return tensor;
    tr_fail("`%s` is %s, not %s", name, tr_dtype_name(tensor->elements.tag), tr_dtype_name(dtype));
    return NULL;
}

uint32_t tr_size(const tr_tensors *tensors, const char *name, size_t axis) {
    const tr_tensor *tensor = find(tensors, name);
    if (tensor && axis < tensor->shape.len) return tensor->shape.ptr[axis];
    tr_fail("`%s` has no dimension %zu", name, axis);
    return 0;
}

static bool same_shape(tr_shape a, tr_shape b) {
    return a.len == b.len && (!a.len || memcmp(a.ptr, b.ptr, a.len * sizeof *a.ptr) == 0);
}

static char *shape_text(tr_shape shape) {
    char *text = tr_format("[");
    for (size_t i = 0; i < shape.len; i++) tr_append(&text, "%s%u", i ? ", " : "", shape.ptr[i]);
    tr_append(&text, "]");
    return text;
}

static tr_tensor *find_shaped(const tr_tensors *tensors, const char *name, tr_dtype dtype,
                              tr_shape shape) {
    tr_tensor *tensor = tr_find_tensor(tensors, name, dtype);
    if (!tensor || same_shape(tensor->shape, shape)) return tensor;
    char *found = shape_text(tensor->shape), *wanted = shape_text(shape);
    tr_fail("`%s` has shape %s, not %s", name, found, wanted);
    free(found);
    free(wanted);
    return NULL;
}

float *tr_floats(const tr_tensors *tensors, const char *name, tr_shape shape) {
    tr_tensor *tensor = find_shaped(tensors, name, TR_FLOAT32, shape);
    return tensor ? tensor->elements.val.float32.ptr : NULL;
}

int64_t *tr_int64s(const tr_tensors *tensors, const char *name, tr_shape shape) {
    tr_tensor *tensor = find_shaped(tensors, name, TR_INT64, shape);
    return tensor ? tensor->elements.val.int64.ptr : NULL;
}

uint8_t *tr_uint8s(const tr_tensors *tensors, const char *name, tr_shape shape) {
    tr_tensor *tensor = find_shaped(tensors, name, TR_UINT8, shape);
    return tensor ? tensor->elements.val.uint8.ptr : NULL;
}

tr_tensor tr_zeros(tr_dtype dtype, tr_shape shape) {
    size_t count = tr_count(shape);
    trainer_plugin_types_elements_t elements = {.tag = dtype};
    if (dtype == TR_FLOAT32)
        elements.val.float32 = (contract_list_f32_t){tr_alloc(count, sizeof(float)), count};
    else if (dtype == TR_INT64)
        elements.val.int64 = (contract_list_s64_t){tr_alloc(count, sizeof(int64_t)), count};
    else elements.val.uint8 = (tr_bytes){tr_alloc(count, 1), count};
    return (tr_tensor){{tr_copy(shape.ptr, shape.len, sizeof *shape.ptr), shape.len}, elements};
}

static tr_tensor *put(tr_tensors *tensors, const char *name, tr_tensor tensor) {
    tr_tensor *place = look_up(tensors, name);
    if (place) {
        trainer_plugin_types_tensor_free(place);
    } else {
        trainer_plugin_types_tuple2_string_tensor_t *entry = TR_PUSH(tensors);
        entry->f0 = tr_text("%s", name);
        place = &entry->f1;
    }
    *place = tensor;
    return place;
}

float *tr_add_floats(tr_tensors *tensors, const char *name, tr_shape shape) {
    return put(tensors, name, tr_zeros(TR_FLOAT32, shape))->elements.val.float32.ptr;
}

int64_t *tr_add_int64s(tr_tensors *tensors, const char *name, tr_shape shape) {
    return put(tensors, name, tr_zeros(TR_INT64, shape))->elements.val.int64.ptr;
}

uint8_t *tr_add_uint8s(tr_tensors *tensors, const char *name, tr_shape shape) {
    return put(tensors, name, tr_zeros(TR_UINT8, shape))->elements.val.uint8.ptr;
}
