// Lowers every learning rate after each evaluation whose loss is not a new best.

#include "kinds/scheduler.h"
#include "plateau.h"

static double factor;
static plateau state = PLATEAU_START;

static const tr_key keys[] = {
    {.name = "factor",
     .number = &factor,
     .fallback = "0.5",
     .meaning = "What the learning rates are multiplied by each time, in (0, 1]."},
    {0},
};

static bool open_scheduler(const tr_group *groups, size_t count) {
    (void)groups, (void)count;
    if (factor <= 0 || factor > 1) return tr_fail_key("factor", "%g is not in (0, 1]", factor);
    return true;
}

static bool decide(const tr_progress *progress, tr_rates rates, bool *stop) {
    (void)progress, (void)stop;
    for (size_t i = 0; i < rates.len; i++) rates.ptr[i] *= state.scale;
    return true;
}

static bool observe(const tr_evaluation *evaluation) {
    const tr_figure *loss = tr_find_figure(&evaluation->figures, "loss");
    if (!loss) return false;
    take_loss(&state, loss->value, factor);
    return true;
}

// A resumed run, and a call made again after a fault, start from these bytes in a fresh instance.
static bool save(tr_bytes *saved) { return tr_save(saved, &state, sizeof state); }
static bool restore(const tr_bytes *saved) { return tr_restore(saved, &state, sizeof state); }

const tr_scheduler scheduler_plugin = {
    .keys = keys,
    .open = open_scheduler,
    .decide = decide,
    .observe = observe,
    .save = save,
    .restore = restore,
};
