// Config keys, declared once for both the parser and the JSON Schema.

#ifndef TRAINER_CONFIG_H
#define TRAINER_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

// A table of keys ends with `{0}`. NULL is a table with none.
typedef struct {
    const char *name;

    // Where the value goes. Set one: it is also the key's type.
    double *number;
    int64_t *integer;
    bool *boolean;
    char **string; // Starts as NULL, and belongs to the parser.

    // These two are JSON, as "1.5" or "\"a.txt\"". A key with no `fallback` is required, and its
    // `example` lets `trainer plugin check` open the plugin.
    const char *fallback;
    const char *example;

    const char *meaning;
} tr_key;

// Sets every key from a JSON object. A key that is unknown, missing, repeated or of another type
// fails the call.
bool tr_parse(const tr_key *keys, const char *json);

// A new string, for the caller to free.
char *tr_schema(const tr_key *keys);

// What the results of a model, loss or metric are meant to depend on. `trainer plugin check` then
// reports that, and does not fail it. Join them with `|`.
enum {
    TR_ON_RANDOMNESS = 1,
    TR_ON_BATCH = 2,
    TR_ON_PADDING = 4,
    TR_ON_TARGET = 8,
    TR_ON_UNLABELLED = 16,
    TR_ON_ORDER = 32,
};

// As `tr_schema`, with those listed in it.
char *tr_declaring_schema(const tr_key *keys, unsigned depends_on);

#endif
