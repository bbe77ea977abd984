// The state that the parts of the driver share.
#pragma once

#include <deque>
#include <map>

#include "standin.h"

#define TRY(call)                                        \
    do {                                                 \
        if (const CUresult error = (call)) return error; \
    } while (false)

// Opens an entry point that needs a context.
#define ENTER()                        \
    const auto held = standin::lock(); \
    TRY(standin::check_context(__func__))

// A device and its primary context.
struct CUctx_st {
    int ordinal = 0;
    bool is_retained = false;
    bool is_hung = false;
    CUresult sticky = CUDA_SUCCESS;
    size_t allocated = 0;
    // Destroyed ones too, until their work is done.
    std::vector<std::shared_ptr<CUstream_st>> streams;
};

struct CUgraph_st {
    CUcontext context = nullptr;
    std::vector<std::function<void()>> nodes;
    bool is_spoilt = false;
};

struct CUstream_st {
    struct Operation {
        standin::Mark after;
        standin::Work work;
    };

    CUcontext context = nullptr;
    std::deque<Operation> pending;
    uint64_t done = 0;
    std::shared_ptr<CUgraph_st> capture;
    bool is_destroyed = false;
    // These two reveal communication that overlaps with compute.
    standin::Mark last_wait;
    uint64_t last_compute = 0;

    uint64_t end() const { return done + pending.size(); }
};

namespace standin {

constexpr int COMPUTE_MAJOR = 9, COMPUTE_MINOR = 0;

// The live objects of a kind, by handle. Never destroyed: threads may outlive `main`.
template <class T> std::map<const T*, std::shared_ptr<T>>& live() {
    static auto& objects = *new std::map<const T*, std::shared_ptr<T>>;
    return objects;
}

template <class T> T* make_live(std::shared_ptr<T> object) {
    return (live<T>()[object.get()] = object).get();
}

CUcontext current_context();

// Whether the handle is live, and of the current context.
template <class T> bool is_ours(const T* handle) {
    return live<T>().count(handle) && handle->context == current_context();
}

size_t memory_per_device();
bool is_pinned(Span span);

// Fails every later call on the device.
void lose(CUcontext context, CUresult error, const char* call, const char* why);
void take_device_faults(CUcontext context);

// Runs what `mark` depends on and nothing else. False if that is held up.
bool demand(const Mark& mark);

}  // namespace standin
