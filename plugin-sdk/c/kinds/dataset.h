// Include this in the one file that defines `dataset_plugin`.

#ifndef TRAINER_DATASET_H
#define TRAINER_DATASET_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. Does slow work once a machine, in an instance of its own, for the host's `index`.
    bool (*build_index)(const tr_role *role);
    // Optional.
    bool (*open)(const tr_role *role);
    bool (*describe)(tr_description *data);
    // `index` is less than the length that `describe` gave.
    bool (*get)(uint64_t index, tr_sample *sample);
    // Optional. Tells a person where a sample comes from, in a string from `tr_text`.
    tr_string (*name)(uint64_t index);
    // Optional. Takes a sampler's revision, which replaces the one before.
    bool (*revise)(const tr_bytes *revision);
} tr_dataset;

extern const tr_dataset dataset_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_dataset_schema(tr_string *schema) {
    *schema = tr_adopt(tr_schema(dataset_plugin.keys));
}

static uint64_t tr_dataset_length;

static bool tr_measure_dataset(void) {
    tr_description data = {0};
    bool ok = dataset_plugin.describe(&data);
    tr_dataset_length = data.length;
    trainer_plugin_types_description_free(&data);
    return ok;
}

static bool tr_name_sample(uint64_t index, tr_string *name) {
    unsigned long long number = index;
    if (index >= tr_dataset_length) return tr_fail("there is no sample %llu", number);
    *name = dataset_plugin.name ? dataset_plugin.name(index) : tr_text("sample %llu", number);
    return true;
}

bool exports_trainer_plugin_dataset_build_index(tr_string *config, tr_role *role, tr_error *error) {
    bool ok = tr_configure(dataset_plugin.keys, config);
    if (ok && dataset_plugin.build_index) ok = dataset_plugin.build_index(role);
    trainer_plugin_types_role_free(role);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_dataset_open(tr_string *config, tr_role *role, tr_error *error) {
    bool ok = tr_configure(dataset_plugin.keys, config);
    if (ok && dataset_plugin.open) ok = dataset_plugin.open(role);
    trainer_plugin_types_role_free(role);
    return tr_reply(ok && tr_measure_dataset(), error);
}

bool exports_trainer_plugin_dataset_describe(tr_description *data, tr_error *error) {
    *data = (tr_description){0};
    bool ok = tr_reply(dataset_plugin.describe(data), error);
    if (!ok) trainer_plugin_types_description_free(data);
    return ok;
}

bool exports_trainer_plugin_dataset_revise(tr_bytes *revision, tr_error *error) {
    bool ok = dataset_plugin.revise
                  ? dataset_plugin.revise(revision) && tr_measure_dataset()
                  : tr_fail("the sampler sent a revision, and this dataset takes none");
    contract_list_u8_free(revision);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_dataset_get(contract_list_u64_t *indices,
                                        exports_trainer_plugin_dataset_list_sample_t *samples,
                                        tr_error *error) {
    *samples = (exports_trainer_plugin_dataset_list_sample_t){0};
    bool ok = true;
    for (uint32_t place = 0; ok && place < indices->len; place++) {
        trainer_plugin_host_begin_sample(place);
        uint64_t index = indices->ptr[place];
        tr_sample *sample = TR_PUSH(samples);
        ok = tr_name_sample(index, &sample->name) && dataset_plugin.get(index, sample) &&
             !tr_failed();
    }
    contract_list_u64_free(indices);
    ok = tr_reply(ok, error);
    if (!ok) exports_trainer_plugin_dataset_list_sample_free(samples);
    return ok;
}

bool exports_trainer_plugin_dataset_peek(contract_list_u64_t *indices, tr_strings *fields,
                                         exports_trainer_plugin_dataset_list_sample_t *samples,
                                         tr_error *error) {
    contract_list_string_free(fields);
    return exports_trainer_plugin_dataset_get(indices, samples, error);
}

bool exports_trainer_plugin_dataset_name(uint64_t index, tr_string *name, tr_error *error) {
    *name = (tr_string){0};
    bool ok = tr_reply(tr_name_sample(index, name), error);
    if (!ok) contract_string_free(name);
    return ok;
}

#endif
