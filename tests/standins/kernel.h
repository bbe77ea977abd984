// What a compiled kernel and the driver agree on. It includes nothing: every kernel is compiled
// with it.
#ifndef STANDIN_KERNEL_H
#define STANDIN_KERNEL_H

namespace standin {

constexpr unsigned WARP_SIZE = 32;

struct Dim {
    unsigned x, y, z;
};

// Where the running thread is, and its way back to the driver. Each module has one.
struct Place {
    Dim thread, block, block_size, grid_size;
    // The block's threads that have yet to start.
    const Dim *next, *end;
    void (*barrier)(int site);
    // Offers `bits`, and returns those that lane `source` offered.
    unsigned long long (*shuffle)(unsigned mask, unsigned long long bits, unsigned source);
};

struct Parameter {
    unsigned size;
    bool is_pointer;
};

// Filled in by the function `standin_describe_<name>` of a module.
struct Kernel {
    // Runs the threads that have yet to start, one after another.
    void (*run)(void* const* arguments);
    const Parameter* parameters;
    unsigned parameter_count;
    Place* place;
    char *shared_start, *shared_end;
};

}  // namespace standin

#endif
