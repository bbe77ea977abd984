// Include this in the one file that defines `metric_plugin`.

#ifndef TRAINER_METRIC_H
#define TRAINER_METRIC_H

#include <stdlib.h>

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. `data` describes the samples after every transform.
    bool (*open)(const tr_description *data);
    // One JSON value a sample, from the model's outputs and the fields. `trainer predict` writes
    // them.
    bool (*records)(const tr_batch *batch, tr_strings *records);
    // Adds a record to the tally. They may come from other instances.
    bool (*fold)(const char *record);
    // Gives the tally's metrics, and empties it.
    bool (*finish)(tr_figures *figures);
    // Optional: `TR_ON_PADDING` and the like, from config.h.
    unsigned depends_on;
} tr_metric;

extern const tr_metric metric_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_metric_schema(tr_string *schema) {
    *schema = tr_adopt(tr_declaring_schema(metric_plugin.keys, metric_plugin.depends_on));
}

bool exports_trainer_plugin_metric_open(tr_string *config, tr_description *data, tr_error *error) {
    bool ok = tr_configure(metric_plugin.keys, config);
    if (ok && metric_plugin.open) ok = metric_plugin.open(data);
    trainer_plugin_types_description_free(data);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_metric_records(tr_batch *batch, tr_strings *records, tr_error *error) {
    *records = (tr_strings){0};
    bool ok = tr_reply(metric_plugin.records(batch, records), error);
    trainer_plugin_types_batch_free(batch);
    if (!ok) contract_list_string_free(records);
    return ok;
}

bool exports_trainer_plugin_metric_fold(tr_strings *records, tr_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < records->len; i++) {
        char *record = tr_c_string(records->ptr[i]);
        ok = metric_plugin.fold(record);
        free(record);
    }
    contract_list_string_free(records);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_metric_finish(exports_trainer_plugin_metric_list_figure_t *finished,
                                          tr_error *error) {
    tr_figures figures = {0};
    bool ok = tr_reply(metric_plugin.finish(&figures), error);
    *finished = (exports_trainer_plugin_metric_list_figure_t){figures.ptr, figures.len};
    if (!ok) trainer_plugin_types_list_figure_free(&figures);
    return ok;
}

#endif
