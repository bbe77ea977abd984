// Each epoch takes a share of the set in order, from a random start, wrapping round.

#include "kinds/sampler.h"
#include "window.h"

static double share;

static const tr_key keys[] = {
    {.name = "share",
     .number = &share,
     .fallback = "1.0",
     .meaning = "The part of the set that an epoch takes, in (0, 1]."},
    {0},
};

static bool open_sampler(const tr_description *data) {
    (void)data;
    if (share <= 0 || share > 1) return tr_fail_key("share", "%g is not in (0, 1]", share);
    return true;
}

static bool prepare(const tr_epoch *epoch, tr_request *request) {
    request->val.begin.length = window_length(epoch->dataset_length, share);
    return true;
}

// The start follows from the epoch's key, so there is no state to save.
static uint64_t index_at(const tr_epoch *epoch, uint64_t position) {
    uint64_t start = tr_below(epoch->key, 0, epoch->dataset_length);
    return window_index(epoch->dataset_length, start, position);
}

const tr_sampler sampler_plugin = {
    .keys = keys, .open = open_sampler, .prepare = prepare, .index = index_at};
