// What the stand-in driver lends to the other stand-ins.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

// Unless `condition` holds, says why the call is refused and returns `code` from it.
#define REQUIRE(condition, code, why)         \
    do {                                      \
        if (!(condition)) {                   \
            standin::complain(__func__, why); \
            return code;                      \
        }                                     \
    } while (false)

namespace standin {

void complain(const char* call, const char* why);

// One lock guards all of the stand-ins, and is held while device work runs.
using Lock = std::unique_lock<std::recursive_mutex>;
[[nodiscard]] Lock lock();

// Fails if the thread has no context, or its device is lost.
CUresult check_context(const char* call);
// Likewise, and if the thread is capturing, which spoils the capture.
CUresult check_outside_capture(const char* call);
int current_device();

// Runs all that the current device has queued, however long it takes. Call it without the lock.
CUresult synchronize(const char* call);

struct Span {
    const void* start;
    size_t size;
};

// Whether the span lies within one allocation. An empty span may lie anywhere.
bool is_on_device(int device, Span span);

// Queues or captures `work`. `touched` must be device memory now, and again whenever it runs.
CUresult enqueue(const char* call, CUstream stream, std::vector<Span> touched,
                 std::function<void()> work);

// The point in a stream at which `position` operations are done.
struct Mark {
    std::shared_ptr<CUstream_st> stream;
    uint64_t position = 0;
};

// Returns false while it waits for a peer, and is then called again.
using Work = std::function<bool()>;

// Whether the stream exists on `device`, and is not capturing.
bool can_communicate_on(int device, CUstream stream);
// Queues `work` behind `last` as well, and moves `last` past it.
void enqueue_communication(CUstream stream, Mark& last, Work work);

// The number in an environment variable.
size_t setting(const char* name, size_t otherwise);

// Whether the environment asks for this kernel or call to be wrong, for a result of that size.
bool is_planted_wrong(const char* what, size_t elements);

// Consumes the file that asks for `fault`, if there is one.
bool take_fault(const char* fault, int device);

enum class Counter {
    compilations,
    kernel_launches,
    graph_launches,
    products,
    tf32_products,
    bf16_products,
    epilogues,
    attentions,
    convolutions,
    bf16_convolutions,
    nondeterministic_convolutions,
    communicators,
    aborts,
    sends,
    all_gathers,
    all_reduces,
    overlaps,
};

void count(Counter counter);

}  // namespace standin
