#pragma once

#include "kernel.h"

namespace standin {

constexpr unsigned MAX_THREADS = 1024;

// Runs every thread of a launch, under the lock. Returns what went wrong, or null.
const char* run_grid(const Kernel& kernel, Dim grid, Dim block, void* const* arguments);

}  // namespace standin
