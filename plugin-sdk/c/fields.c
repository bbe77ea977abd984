#include "trainer.h"

tr_field *tr_find_field(const tr_description *data, const char *name, tr_dtype dtype) {
    for (size_t i = 0; i < data->fields.len; i++) {
        tr_field *field = &data->fields.ptr[i];
        if (!tr_equals(field->name, name)) continue;
        if (field->dtype.is_some && field->dtype.val == dtype) return field;
        const char *found = field->dtype.is_some ? tr_dtype_name(field->dtype.val) : "text";
        tr_fail("field `%s` is %s, not %s", name, found, tr_dtype_name(dtype));
        return NULL;
    }
    tr_fail("the data has no field `%s`", name);
    return NULL;
}

uint32_t tr_classes(const tr_description *data, const char *name) {
    const tr_field *field = tr_find_field(data, name, TR_INT64);
    if (field && !field->shape.len && field->classes.len) return (uint32_t)field->classes.len;
    tr_fail("field `%s` does not hold one named class a sample", name);
    return 0;
}

tr_field *tr_add_field(tr_description *data, const char *name, tr_dtype dtype, tr_shape shape) {
    tr_field *field = TR_PUSH(&data->fields);
    *field = (tr_field){.name = tr_text("%s", name), .dtype = {true, dtype}};
    for (size_t i = 0; i < shape.len; i++)
        *TR_PUSH(&field->shape) = (contract_option_u32_t){shape.ptr[i] != TR_VARIES, shape.ptr[i]};
    return field;
}

void tr_add_class_field(tr_description *data, const char *name, char *const *classes,
                        size_t count) {
    tr_field *field = tr_add_field(data, name, TR_INT64, TR_SCALAR);
    field->padding = TR_NO_CLASS;
    for (size_t i = 0; i < count; i++) *TR_PUSH(&field->classes) = tr_text("%s", classes[i]);
}
