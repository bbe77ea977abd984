// Include this in the one file that defines `sampler_plugin`.

#ifndef TRAINER_SAMPLER_H
#define TRAINER_SAMPLER_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. `data` describes the training set.
    bool (*open)(const tr_description *data);
    // Optional. `request` comes as `begin`, with each sample once. If it is changed to another
    // case, the host serves that and calls again.
    bool (*prepare)(const tr_epoch *epoch, tr_request *request);
    // The sample at a position of the epoch. It changes no state.
    uint64_t (*index)(const tr_epoch *epoch, uint64_t position);
    // Optional. Takes the tensors that `prepare` asked for, a micro-batch at a time.
    bool (*observe)(const tr_observation *observation);
    // Both or neither. They cover all that the answers depend on, the keys aside.
    bool (*save)(tr_bytes *saved);
    bool (*restore)(const tr_bytes *saved);
} tr_sampler;

extern const tr_sampler sampler_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_sampler_schema(tr_string *schema) {
    *schema = tr_adopt(tr_schema(sampler_plugin.keys));
}

bool exports_trainer_plugin_sampler_open(tr_string *config, tr_description *data, tr_error *error) {
    bool ok = tr_configure(sampler_plugin.keys, config);
    if (ok && sampler_plugin.open) ok = sampler_plugin.open(data);
    trainer_plugin_types_description_free(data);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_sampler_prepare(tr_epoch *epoch, tr_request *request, tr_error *error) {
    trainer_plugin_types_epoch_plan_t plan = {.length = epoch->dataset_length, .distinct = true};
    *request = (tr_request){TRAINER_PLUGIN_TYPES_REQUEST_BEGIN, {.begin = plan}};
    bool ok = tr_reply(!sampler_plugin.prepare || sampler_plugin.prepare(epoch, request), error);
    if (!ok) trainer_plugin_types_request_free(request);
    return ok;
}

bool exports_trainer_plugin_sampler_page(tr_epoch *epoch, uint64_t first, uint32_t count,
                                         contract_list_u64_t *indices, tr_error *error) {
    *indices = (contract_list_u64_t){tr_alloc(count, sizeof *indices->ptr), count};
    for (uint32_t i = 0; i < count; i++) indices->ptr[i] = sampler_plugin.index(epoch, first + i);
    bool ok = tr_reply(true, error);
    if (!ok) contract_list_u64_free(indices);
    return ok;
}

bool exports_trainer_plugin_sampler_observe(tr_observation *observation, tr_error *error) {
    bool ok = !sampler_plugin.observe || sampler_plugin.observe(observation);
    trainer_plugin_types_observation_free(observation);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_sampler_save(tr_bytes *saved, tr_error *error) {
    *saved = (tr_bytes){0};
    bool ok = tr_reply(!sampler_plugin.save || sampler_plugin.save(saved), error);
    if (!ok) contract_list_u8_free(saved);
    return ok;
}

bool exports_trainer_plugin_sampler_restore(tr_bytes *saved, tr_error *error) {
    bool ok = !sampler_plugin.restore || sampler_plugin.restore(saved);
    contract_list_u8_free(saved);
    return tr_reply(ok, error);
}

#endif
