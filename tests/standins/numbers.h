// The arithmetic that cuBLAS and cuDNN share.
#pragma once

#include <cstddef>

namespace standin {

// TF32 is stored as float32, and rounded as it is read.
enum class Precision { f32, tf32, bf16 };

inline size_t size_of(Precision precision) { return precision == Precision::bf16 ? 2 : 4; }

// Reads `count` numbers that lie `step` apart, from the one at `first`.
void widen(float* to, const void* from, Precision precision, size_t first, size_t step,
           size_t count);
void narrow(void* to, const float* from, Precision precision, size_t count);

void add_scaled(float* to, const float* from, float factor, size_t count);
float dot(const float* left, const float* right, size_t count);

// Spoils both ends of a workspace; the whole of a large one would take too long.
void scribble(void* workspace, size_t size);

}  // namespace standin
