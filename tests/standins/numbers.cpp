#include "numbers.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

// For inner loops over buffers whose bounds were checked, which ASan would not let vectorise.
#define UNCHECKED __attribute__((no_sanitize("address")))

namespace standin {
namespace {

// Clears the low `dropped` bits, to the nearest and ties to even. A NaN stays one.
uint32_t rounded(float value, int dropped) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (value != value) return 0x7fc00000;
    bits += (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    return bits >> dropped << dropped;
}

float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace

void widen(float* to, const void* from, Precision precision, size_t first, size_t step,
           size_t count) {
    const auto* halves = static_cast<const uint16_t*>(from);
    const auto* floats = static_cast<const float*>(from);
    for (size_t nth = 0, at = first; nth < count; nth++, at += step) {
        switch (precision) {
            case Precision::f32: to[nth] = floats[at]; break;
            case Precision::tf32: to[nth] = from_bits(rounded(floats[at], 13)); break;
            case Precision::bf16: to[nth] = from_bits(uint32_t(halves[at]) << 16); break;
        }
    }
}

void narrow(void* to, const float* from, Precision precision, size_t count) {
    if (precision != Precision::bf16) {
        std::copy_n(from, count, static_cast<float*>(to));
        return;
    }
    for (size_t at = 0; at < count; at++)
        static_cast<uint16_t*>(to)[at] = rounded(from[at], 16) >> 16;
}

UNCHECKED void add_scaled(float* to, const float* from, float factor, size_t count) {
    for (size_t at = 0; at < count; at++) to[at] += factor * from[at];
}

UNCHECKED float dot(const float* left, const float* right, size_t count) {
    float sum = 0;
    for (size_t at = 0; at < count; at++) sum += left[at] * right[at];
    return sum;
}

void scribble(void* workspace, size_t size) {
    const size_t end = std::min<size_t>(size, 16 << 10);
    std::fill_n(static_cast<char*>(workspace), end, -1);
    std::fill_n(static_cast<char*>(workspace) + size - end, end, -1);
}

}  // namespace standin
