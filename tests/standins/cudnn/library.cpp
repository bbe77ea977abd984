// cuDNN's version, sub-libraries and handles.
#include <dlfcn.h>

#include <cstdio>
#include <string>

#include "descriptor.h"

using namespace standin;

namespace {

// Like the real one, it loads a sub-library by name, and aborts if that fails.
cudnnStatus_t load_part(const char* part) {
    if (!dlopen((std::string("libcudnn_") + part + ".so.9").c_str(), RTLD_NOW)) {
        fprintf(stderr, "Invalid handle. Cannot load symbol of libcudnn_%s\n", part);
        abort();
    }
    return CUDNN_STATUS_SUCCESS;
}

}  // namespace

size_t cudnnGetVersion() {
    load_part("graph");
    return setting("STANDIN_CUDNN_VERSION", CUDNN_VERSION);
}

size_t cudnnGetCudartVersion() { return CUDA_VERSION; }
cudnnStatus_t cudnnGraphVersionCheck() { return load_part("graph"); }
cudnnStatus_t cudnnOpsVersionCheck() { return load_part("ops"); }
cudnnStatus_t cudnnCnnVersionCheck() { return load_part("cnn"); }
void cudnnGetLastErrorString(char* message, size_t room) { snprintf(message, room, "%s", ""); }

const char* cudnnGetErrorString(cudnnStatus_t status) {
#define NAME(known) \
    case known: return #known
    switch (status) {
        NAME(CUDNN_STATUS_NOT_INITIALIZED);
        NAME(CUDNN_STATUS_BAD_PARAM);
        NAME(CUDNN_STATUS_NOT_SUPPORTED);
        NAME(CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING);
        NAME(CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE);
        NAME(CUDNN_STATUS_INTERNAL_ERROR);
        NAME(CUDNN_STATUS_EXECUTION_FAILED);
        default: return "CUDNN_UNKNOWN_STATUS";
    }
#undef NAME
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    if (check_outside_capture(__func__)) return CUDNN_STATUS_NOT_INITIALIZED;
    for (const char* part : {"heuristic", "engines_precompiled", "engines_runtime_compiled"}) {
        load_part(part);
    }
    *handle = new cudnnContext{current_device()};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    delete handle;
    return synchronize(__func__) ? CUDNN_STATUS_INTERNAL_ERROR : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    if (!handle) return CUDNN_STATUS_BAD_PARAM;
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}
