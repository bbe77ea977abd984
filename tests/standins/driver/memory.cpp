// Device and pinned memory. Both come from the heap, where AddressSanitizer watches them.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver.h"

using namespace standin;

namespace {

constexpr int HOST = -1;
constexpr size_t ALIGNMENT = 256;
// Touching every page of each cuBLAS workspace would take most of a test's time.
constexpr size_t MOST_SPOILED = 2 << 20;

struct Allocation {
    size_t size;
    int device;
};

auto& allocations = *new std::map<uintptr_t, Allocation>;

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

// All ones is a NaN in every floating-point type.
void* allocate(size_t size, int device) {
    void* start = nullptr;
    if (posix_memalign(&start, ALIGNMENT, size) != 0) return nullptr;
    allocations[uintptr_t(start)] = {size, device};
    return memset(start, 0xff, std::min(size, MOST_SPOILED));
}

CUresult release(const char* call, void* start, bool is_host) {
    TRY(synchronize(call));
    if (!start) return CUDA_SUCCESS;
    const auto held = lock();
    const auto found = allocations.find(uintptr_t(start));
    REQUIRE(
        found != allocations.end() && found->second.device == (is_host ? HOST : current_device()),
        CUDA_ERROR_INVALID_VALUE, "that is not the start of such an allocation");
    if (!is_host) current_context()->allocated -= found->second.size;
    allocations.erase(found);
    free(start);
    return CUDA_SUCCESS;
}

// A copy between the device and the pinned span `host`, which a graph may outlive.
CUresult enqueue_transfer(const char* call, CUstream stream, void* to, const void* from,
                          Span host) {
    if (!is_pinned(host)) {
        complain(call, "the host memory is not within one pinned allocation");
        return CUDA_ERROR_INVALID_VALUE;
    }
    const Span device = {host.start == to ? from : to, host.size};
    return enqueue(call, stream, {device}, [=, context = current_context()] {
        if (!is_pinned(host))
            return lose(context, CUDA_ERROR_ILLEGAL_ADDRESS, call, "freed memory");
        memcpy(to, from, host.size);
    });
}

}  // namespace

bool standin::is_on_device(int device, Span span) {
    if (span.size == 0) return true;
    const auto held = lock();
    auto found = allocations.upper_bound(uintptr_t(span.start));
    if (found == allocations.begin()) return false;
    const auto& [start, allocation] = *--found;
    const size_t offset = uintptr_t(span.start) - start;
    return allocation.device == device && offset < allocation.size &&
           span.size <= allocation.size - offset;
}

bool standin::is_pinned(Span span) { return is_on_device(HOST, span); }

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
    ENTER();
    TRY(check_outside_capture(__func__));
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is zero");
    const CUcontext context = current_context();
    if (take_fault("oom", context->ordinal)) return CUDA_ERROR_OUT_OF_MEMORY;
    if (size > memory_per_device() - context->allocated) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = CUdeviceptr(allocate(size, context->ordinal));
    if (!*address) return CUDA_ERROR_OUT_OF_MEMORY;
    context->allocated += size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
    ENTER();
    TRY(check_outside_capture(__func__));
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is zero");
    *start = allocate(size, HOST);
    return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree_v2(CUdeviceptr address) { return release(__func__, pointer(address), false); }
CUresult cuMemFreeHost(void* start) { return release(__func__, start, true); }

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
    return enqueue_transfer(__func__, stream, pointer(to), from, {from, size});
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t size, CUstream stream) {
    return enqueue_transfer(__func__, stream, to, pointer(from), {to, size});
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    REQUIRE(to + size <= from || from + size <= to, CUDA_ERROR_INVALID_VALUE, "the spans overlap");
    return enqueue(__func__, stream, {{pointer(to), size}, {pointer(from), size}},
                   [=] { memcpy(pointer(to), pointer(from), size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
    return enqueue(__func__, stream, {{pointer(to), size}},
                   [=] { memset(pointer(to), byte, size); });
}
