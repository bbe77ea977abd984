#ifndef NOISE_H
#define NOISE_H

#include <stddef.h>
#include <stdint.h>

// Number `counter` of the stream that `key` names.
typedef float keyed_draw(uint64_t key, uint64_t counter);

static inline void add_noise(float *values, size_t count, float deviation, keyed_draw *draw,
                             uint64_t key) {
    for (size_t i = 0; i < count; i++) values[i] += deviation * draw(key, i);
}

#endif
