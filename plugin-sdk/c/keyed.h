// Keyed randomness: a number is a pure function of a key and a counter, as in the Rust SDK.

#ifndef TRAINER_KEYED_H
#define TRAINER_KEYED_H

#include <stdint.h>

uint64_t tr_bits(uint64_t key, uint64_t counter);
// Uniform on [0, bound).
uint64_t tr_below(uint64_t key, uint64_t counter, uint64_t bound);
// Uniform on [0, 1).
float tr_uniform(uint64_t key, uint64_t counter);
// Standard normal.
float tr_normal(uint64_t key, uint64_t counter);

// The key of a numbered part, or of a named purpose. Each has a stream of its own.
uint64_t tr_key_at(uint64_t key, uint64_t number);
uint64_t tr_key_named(uint64_t key, const char *purpose);

#endif
