#ifndef SIZES_H
#define SIZES_H

#include <stdint.h>

static inline uint64_t linear_parameters(uint32_t inputs, uint32_t outputs) {
    return ((uint64_t)inputs + 1) * outputs;
}

// The weights and biases of both layers.
static inline uint64_t count_parameters(uint32_t features, uint32_t width, uint32_t classes) {
    return linear_parameters(features, width) + linear_parameters(width, classes);
}

#endif
