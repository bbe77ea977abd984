#include "keyed.h"

#include <math.h>
#include <string.h>

static const uint64_t GOLDEN_RATIO = 0x9e3779b97f4a7c15;
static const float TAU = 6.28318530717958647692f;

// The finaliser of SplitMix64.
static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static float unit(uint64_t bits24) { return (float)bits24 / (1 << 24); }

uint64_t tr_bits(uint64_t key, uint64_t counter) {
    return mix(key ^ mix((counter + 1) * GOLDEN_RATIO));
}

uint64_t tr_below(uint64_t key, uint64_t counter, uint64_t bound) {
    return (uint64_t)((__uint128_t)tr_bits(key, counter) * bound >> 64);
}

float tr_uniform(uint64_t key, uint64_t counter) { return unit(tr_bits(key, counter) >> 40); }

// The Box-Muller transform.
float tr_normal(uint64_t key, uint64_t counter) {
    uint64_t bits = tr_bits(key, counter);
    return sqrtf(-2 * logf(1 - unit(bits >> 40))) * cosf(TAU * unit(bits & 0xffffff));
}

uint64_t tr_key_at(uint64_t key, uint64_t number) {
    return mix(tr_bits(key, number) + GOLDEN_RATIO);
}

uint64_t tr_key_named(uint64_t key, const char *purpose) {
    key = tr_key_at(key, strlen(purpose));
    while (*purpose) key = tr_key_at(key, (unsigned char)*purpose++);
    return key;
}
