#include <stdio.h>
#include <stdlib.h>

#include "trainer.h"

bool tr_configure(const tr_key *keys, tr_string *config) {
    char *json = tr_c_string(*config);
    bool ok = tr_parse(keys, json);
    free(json);
    contract_string_free(config);
    return ok;
}

bool tr_reply(bool ok, tr_error *error) {
    // A plugin never exits, so nothing else would empty the buffer.
    fflush(stdout);

    tr_failure failure = tr_take_failure();
    if (ok && !failure.message) return true;
    if (!failure.message) failure.message = tr_format("the call returned false without `tr_fail`");
    *error = (tr_error){.message = tr_adopt(failure.message), .key.is_some = failure.key != NULL};
    if (failure.key) error->key.val = tr_adopt(failure.key);
    if (failure.place) *TR_PUSH(&error->trace) = tr_adopt(failure.place);
    return false;
}
