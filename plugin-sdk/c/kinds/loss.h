// Include this in the one file that defines `loss_plugin`.

#ifndef TRAINER_LOSS_H
#define TRAINER_LOSS_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. An objective that is given no term minimises total `loss` over total `count`.
    bool (*open)(const tr_description *data, tr_objective *objective);

    // Set one of these two. Both see the model's outputs and the fields, and give sums: the host
    // divides once the whole batch is in.
    bool (*compute)(const tr_batch *batch, bool want_gradients, tr_loss_value *value);
    // The graph form, which the host differentiates. It has a scalar output for each total.
    bool (*build)(tr_graph *graph);
    // Optional: `TR_ON_PADDING` and the like, from config.h.
    unsigned depends_on;
} tr_loss;

extern const tr_loss loss_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_loss_schema(tr_string *schema) {
    *schema = tr_adopt(tr_declaring_schema(loss_plugin.keys, loss_plugin.depends_on));
}

bool exports_trainer_plugin_loss_open(tr_string *config, tr_description *data,
                                      tr_objective *objective, tr_error *error) {
    *objective = (tr_objective){0};
    objective->form =
        loss_plugin.build ? TRAINER_PLUGIN_TYPES_FORM_GRAPH : TRAINER_PLUGIN_TYPES_FORM_SANDBOX;
    bool ok = tr_configure(loss_plugin.keys, config);
    if (ok && loss_plugin.open) ok = loss_plugin.open(data, objective);
    if (!objective->terms.len) tr_add_term(objective, "loss", 1, "count");
    trainer_plugin_types_description_free(data);
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_objective_free(objective);
    return ok;
}

bool exports_trainer_plugin_loss_compute(tr_batch *batch, bool want_gradients, tr_loss_value *value,
                                         tr_error *error) {
    *value = (tr_loss_value){0};
    bool ok = loss_plugin.compute ? loss_plugin.compute(batch, want_gradients, value)
                                  : tr_fail("the loss has no `compute`");
    trainer_plugin_types_batch_free(batch);
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_loss_value_free(value);
    return ok;
}

bool exports_trainer_plugin_loss_build(
    exports_trainer_plugin_loss_list_tuple2_string_tensor_type_t *inputs,
    trainer_plugin_types_graph_t *built, tr_error *error) {
    tr_graph graph = {.mode = TR_TRAIN};
    for (size_t i = 0; i < inputs->len; i++)
        *TR_PUSH(&graph.offers) = (tr_offer){&inputs->ptr[i].f0, &inputs->ptr[i].f1};
    bool ok = loss_plugin.build ? loss_plugin.build(&graph) : tr_fail("the loss has no `build`");
    exports_trainer_plugin_loss_list_tuple2_string_tensor_type_free(inputs);
    return tr_reply_graph(ok, &graph, built, error);
}

#endif
