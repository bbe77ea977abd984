// Include this in the one file that defines `scheduler_plugin`.

#ifndef TRAINER_SCHEDULER_H
#define TRAINER_SCHEDULER_H

#include "../trainer.h"

typedef struct {
    const tr_key *keys;
    // Optional. Takes the parameter groups.
    bool (*open)(const tr_group *groups, size_t count);
    // Called once a step, in order. `rates` comes with the config's learning rate for each group:
    // change them, or set `*stop` to end the run before this step.
    bool (*decide)(const tr_progress *progress, tr_rates rates, bool *stop);
    // Optional. Takes each evaluation, before the next step is decided.
    bool (*observe)(const tr_evaluation *evaluation);
    // Both or neither. They cover all that the answers depend on, the keys aside.
    bool (*save)(tr_bytes *saved);
    bool (*restore)(const tr_bytes *saved);
} tr_scheduler;

extern const tr_scheduler scheduler_plugin;

// The exports. Each frees its arguments, and its result too if it fails.

void exports_trainer_plugin_scheduler_schema(tr_string *schema) {
    *schema = tr_adopt(tr_schema(scheduler_plugin.keys));
}

static exports_trainer_plugin_scheduler_list_group_t tr_groups;

bool exports_trainer_plugin_scheduler_open(tr_string *config,
                                           exports_trainer_plugin_scheduler_list_group_t *groups,
                                           tr_error *error) {
    exports_trainer_plugin_scheduler_list_group_free(&tr_groups);
    tr_groups = *groups;
    bool ok = tr_configure(scheduler_plugin.keys, config);
    if (ok && scheduler_plugin.open) ok = scheduler_plugin.open(groups->ptr, groups->len);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_scheduler_decide(tr_progress *progress,
                                             trainer_plugin_types_decision_t *decision,
                                             tr_error *error) {
    tr_rates rates = {0};
    for (size_t i = 0; i < tr_groups.len; i++) *TR_PUSH(&rates) = tr_groups.ptr[i].rate;
    bool stop = false;
    bool ok = tr_reply(scheduler_plugin.decide(progress, rates, &stop), error);
    decision->tag = stop ? TRAINER_PLUGIN_TYPES_DECISION_STOP : TRAINER_PLUGIN_TYPES_DECISION_RATES;
    decision->val.rates = rates;
    if (!ok || stop) contract_list_f64_free(&rates);
    return ok;
}

bool exports_trainer_plugin_scheduler_observe(tr_evaluation *evaluation, tr_error *error) {
    bool ok = !scheduler_plugin.observe || scheduler_plugin.observe(evaluation);
    trainer_plugin_types_evaluation_free(evaluation);
    return tr_reply(ok, error);
}

bool exports_trainer_plugin_scheduler_save(tr_bytes *saved, tr_error *error) {
    *saved = (tr_bytes){0};
    bool ok = tr_reply(!scheduler_plugin.save || scheduler_plugin.save(saved), error);
    if (!ok) contract_list_u8_free(saved);
    return ok;
}

bool exports_trainer_plugin_scheduler_restore(tr_bytes *saved, tr_error *error) {
    bool ok = !scheduler_plugin.restore || scheduler_plugin.restore(saved);
    contract_list_u8_free(saved);
    return tr_reply(ok, error);
}

#endif
