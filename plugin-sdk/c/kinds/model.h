// Include this in the one file that defines `model_plugin`.

#ifndef TRAINER_MODEL_H
#define TRAINER_MODEL_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. `data` describes the samples after every transform.
    bool (*open)(const tr_description *data);
    // Called for each mode and shape of micro-batch. The variables must not depend on the shape,
    // and the training graph must declare them all.
    bool (*build)(tr_graph *graph);
    // Optional: `TR_ON_PADDING` and the like, from config.h.
    unsigned depends_on;
} tr_model;

extern const tr_model model_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_model_schema(tr_string *schema) {
    *schema = tr_adopt(tr_declaring_schema(model_plugin.keys, model_plugin.depends_on));
}

bool exports_trainer_plugin_model_open(tr_string *config, tr_description *data, tr_error *error) {
    bool ok = tr_configure(model_plugin.keys, config);
    if (ok && model_plugin.open) ok = model_plugin.open(data);
    trainer_plugin_types_description_free(data);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_model_build(
    tr_mode mode, exports_trainer_plugin_model_list_tuple2_string_tensor_type_t *inputs,
    trainer_plugin_types_graph_t *built, tr_error *error) {
    tr_graph graph = {.mode = mode};
    for (size_t i = 0; i < inputs->len; i++)
        *TR_PUSH(&graph.offers) = (tr_offer){&inputs->ptr[i].f0, &inputs->ptr[i].f1};
    bool ok = model_plugin.build(&graph);
    exports_trainer_plugin_model_list_tuple2_string_tensor_type_free(inputs);
    return tr_reply_graph(ok, &graph, built, error);
}

#endif
