#include <string.h>

#include "trainer.h"

void tr_add_term(tr_objective *objective, const char *name, float weight, const char *per) {
    *TR_PUSH(&objective->terms) =
        (trainer_plugin_types_term_t){tr_text("%s", name), weight, tr_text("%s", per)};
}

void tr_add_ratio(tr_objective *objective, const char *name, const char *per, tr_better better) {
    *TR_PUSH(&objective->metrics) =
        (trainer_plugin_types_ratio_t){tr_text("%s", name), tr_text("%s", per), better};
}

void tr_add_total(tr_loss_value *value, const char *name, double total) {
    *TR_PUSH(&value->totals) = (contract_tuple2_string_f32_t){tr_text("%s", name), (float)total};
}

float *tr_add_gradient(tr_loss_value *value, const char *term, const char *output, tr_shape shape) {
    tr_tensor tensor = tr_zeros(TR_FLOAT32, shape);
    *TR_PUSH(&value->gradients) =
        (trainer_plugin_types_gradient_t){tr_text("%s", term), tr_text("%s", output), tensor};
    return tensor.elements.val.float32.ptr;
}

void tr_add_figure(tr_figures *figures, const char *name, double value, tr_better better) {
    *TR_PUSH(figures) = (tr_figure){tr_text("%s", name), value, better};
}

const tr_figure *tr_find_figure(const tr_figures *figures, const char *name) {
    for (size_t i = 0; i < figures->len; i++)
        if (tr_equals(figures->ptr[i].name, name)) return &figures->ptr[i];
    tr_fail("the evaluation has no metric `%s`", name);
    return NULL;
}

bool tr_save(tr_bytes *saved, const void *state, size_t size) {
    contract_list_u8_free(saved);
    *saved = (tr_bytes){tr_copy(state, size, 1), size};
    return true;
}

bool tr_restore(const tr_bytes *saved, void *state, size_t size) {
    if (saved->len != size) return tr_fail("the state has %zu bytes, not %zu", saved->len, size);
    memcpy(state, saved->ptr, size);
    return true;
}
