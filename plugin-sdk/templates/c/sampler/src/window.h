#ifndef WINDOW_H
#define WINDOW_H

#include <math.h>
#include <stdint.h>

// A share of `total`, rounded up so that no epoch is empty.
static inline uint64_t window_length(uint64_t total, double share) {
    double length = ceil(share * (double)total);
    return length < (double)total ? (uint64_t)length : total;
}

// The index that is `position` places on from `start`, wrapping round. Both are less than `total`.
static inline uint64_t window_index(uint64_t total, uint64_t start, uint64_t position) {
    return position < total - start ? start + position : position - (total - start);
}

#endif
