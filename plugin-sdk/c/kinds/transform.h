// Include this in the one file that defines `transform_plugin`.

#ifndef TRAINER_TRANSFORM_H
#define TRAINER_TRANSFORM_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. `data` describes what comes in; change it to describe what goes out.
    bool (*open)(tr_description *data);

    // Set one of these three. All randomness must come from `key`.
    bool (*map_sample)(tr_sample *sample, uint64_t key);
    // Joins samples into a micro-batch, in place of the host's padding and stacking.
    bool (*collate)(const tr_sample *samples, size_t count, uint64_t key, tr_batch *batch);
    bool (*map_batch)(tr_batch *batch, uint64_t key);
} tr_transform;

extern const tr_transform transform_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_transform_schema(tr_string *schema) {
    *schema = tr_adopt(tr_schema(transform_plugin.keys));
}

bool exports_trainer_plugin_transform_open(
    tr_string *config, tr_description *data,
    exports_trainer_plugin_transform_tuple2_stage_description_t *opened, tr_error *error) {
    bool ok = tr_configure(transform_plugin.keys, config);
    if (ok && transform_plugin.open) ok = transform_plugin.open(data);
    opened->f0 = transform_plugin.collate     ? TRAINER_PLUGIN_TYPES_STAGE_COLLATE
                 : transform_plugin.map_batch ? TRAINER_PLUGIN_TYPES_STAGE_BATCH
                                              : TRAINER_PLUGIN_TYPES_STAGE_SAMPLE;
    opened->f1 = *data;
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_description_free(data);
    return ok;
}

bool exports_trainer_plugin_transform_map_samples(
    exports_trainer_plugin_transform_list_sample_t *samples, contract_list_u64_t *keys,
    exports_trainer_plugin_transform_list_sample_t *mapped, tr_error *error) {
    bool ok = transform_plugin.map_sample || tr_fail("the transform has no `map_sample`");
    if (keys->len != samples->len) ok = tr_fail("each sample needs one key");
    for (uint32_t place = 0; ok && place < samples->len; place++) {
        trainer_plugin_host_begin_sample(place);
        ok = transform_plugin.map_sample(&samples->ptr[place], keys->ptr[place]) && !tr_failed();
    }
    contract_list_u64_free(keys);
    *mapped = *samples;
    ok = tr_reply(ok, error);
    if (!ok) exports_trainer_plugin_transform_list_sample_free(samples);
    return ok;
}

bool exports_trainer_plugin_transform_collate(
    exports_trainer_plugin_transform_list_sample_t *samples, uint64_t key, tr_batch *batch,
    tr_error *error) {
    *batch = (tr_batch){.size = (uint32_t)samples->len};
    bool ok = transform_plugin.collate
                  ? transform_plugin.collate(samples->ptr, samples->len, key, batch)
                  : tr_fail("the transform has no `collate`");
    exports_trainer_plugin_transform_list_sample_free(samples);
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_batch_free(batch);
    return ok;
}

bool exports_trainer_plugin_transform_map_batch(tr_batch *batch, uint64_t key, tr_batch *mapped,
                                                tr_error *error) {
    bool ok = transform_plugin.map_batch ? transform_plugin.map_batch(batch, key)
                                         : tr_fail("the transform has no `map_batch`");
    *mapped = *batch;
    ok = tr_reply(ok, error);
    if (!ok) trainer_plugin_types_batch_free(batch);
    return ok;
}

#endif
