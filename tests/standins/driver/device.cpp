// Devices, their contexts, and the ways in which they fail.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver.h"

using namespace standin;

namespace {

// Empty until `cuInit`.
auto& devices = *new std::vector<CUctx_st>;
thread_local CUcontext current = nullptr;

CUresult check_device(CUdevice device) {
    const auto held = lock();
    REQUIRE(!devices.empty(), CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
    return size_t(device) < devices.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

Lock standin::lock() {
    static std::recursive_mutex mutex;
    return Lock(mutex);
}

void standin::complain(const char* call, const char* why) {
    fprintf(stderr, "stand-in %s: %s\n", call, why);
}

size_t standin::setting(const char* name, size_t otherwise) {
    const char* text = getenv(name);
    return text ? strtoull(text, nullptr, 10) : otherwise;
}

bool standin::is_planted_wrong(const char* what, size_t elements) {
    const char* wrong = getenv("STANDIN_WRONG");
    return wrong && strcmp(wrong, what) == 0 && elements >= setting("STANDIN_WRONG_FROM", 0);
}

CUcontext standin::current_context() { return current; }
int standin::current_device() { return current->ordinal; }
size_t standin::memory_per_device() { return setting("STANDIN_MEMORY", size_t(4) << 30); }

CUresult standin::check_context(const char* call) {
    const auto held = lock();
    if (current) return current->sticky;
    complain(call, "this thread has no current context");
    return CUDA_ERROR_INVALID_CONTEXT;
}

void standin::lose(CUcontext context, CUresult error, const char* call, const char* why) {
    complain(call, why);
    context->sticky = error;
}

bool standin::take_fault(const char* fault, int device) {
    const char* folder = getenv("STANDIN_FAULTS");
    if (!folder) return false;
    const std::string path = std::string(folder) + "/" + fault + "." + std::to_string(device);
    return rename(path.c_str(), (path + ".fired").c_str()) == 0;
}

void standin::take_device_faults(CUcontext context) {
    if (take_fault("sticky", context->ordinal)) context->sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (take_fault("hang", context->ordinal)) context->is_hung = true;
}

CUresult cuInit(unsigned flags) {
    const auto held = lock();
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
    if (devices.empty()) {
        devices.resize(setting("STANDIN_DEVICES", 4));
        for (size_t nth = 0; nth < devices.size(); nth++) devices[nth].ordinal = nth;
    }
    return devices.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STANDIN_DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    TRY(check_device(0));
    *count = devices.size();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
    TRY(check_device(device));
    REQUIRE(capacity > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for the name");
    snprintf(name, capacity, "Stand-in GPU");
    return CUDA_SUCCESS;
}

// A card that computes otherwise is another card, of which no earlier check says anything.
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    TRY(check_device(device));
    std::string card;
    for (const char* name : {"STANDIN_SERIAL", "STANDIN_WRONG", "STANDIN_ROUNDS_TO_TF32"}) {
        card += std::string(getenv(name) ? getenv(name) : "") + "/";
    }
    const uint64_t halves[] = {std::hash<std::string>()(card), uint64_t(device)};
    memcpy(uuid, halves, sizeof halves);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    TRY(check_device(device));
    const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            CUDA_ERROR_NOT_SUPPORTED, "only the compute capability is played");
    *value = is_major ? COMPUTE_MAJOR : COMPUTE_MINOR;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t* size, CUdevice device) {
    TRY(check_device(device));
    *size = memory_per_device();
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    const auto held = lock();
    TRY(check_device(device));
    if (take_fault("busy", device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    *context = &devices[device];
    devices[device].is_retained = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    const auto held = lock();
    TRY(check_device(0));
    bool is_known = !context;
    for (const CUctx_st& device : devices) is_known |= context == &device && device.is_retained;
    REQUIRE(is_known, CUDA_ERROR_INVALID_CONTEXT, "that is not a retained context");
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(known) \
    case known: *name = #known; return CUDA_SUCCESS
    switch (error) {
        NAME(CUDA_SUCCESS);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_DEVICE_UNAVAILABLE);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_DEVICE);
        NAME(CUDA_ERROR_INVALID_IMAGE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
        NAME(CUDA_ERROR_OPERATING_SYSTEM);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_ILLEGAL_STATE);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_NOT_READY);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_LAUNCH_FAILED);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
#undef NAME
}
