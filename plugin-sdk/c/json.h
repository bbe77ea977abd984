// The scalars of JSON. Each reader skips white space, then either takes one value and moves
// `*at` past it, or reports that there is none.

#ifndef TRAINER_JSON_H
#define TRAINER_JSON_H

#include <stdbool.h>
#include <stdint.h>

// The next character, which is not taken.
char tr_json_peek(const char **at);
// Exactly this text: a bracket, a comma, `true`.
bool tr_json_word(const char **at, const char *word);
// A finite double.
bool tr_json_number(const char **at, double *number);
// Digits that fit, with no fraction or exponent.
bool tr_json_integer(const char **at, int64_t *integer);
// A new string, or NULL. A C string cannot hold \u0000, so that is refused.
char *tr_json_string(const char **at);

// Appends `string`, quoted and escaped, as `tr_append` does.
void tr_json_quote(char **json, const char *string);

#endif
