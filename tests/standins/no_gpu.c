// A libcuda.so.1 with no GPU, beside which the real cuDNN can load and build plans.

int cuDriverGetVersion(int* version) {
    *version = 13000;
    return 0;
}

#define RETURNS(status, name) \
    int name(void) { return status; }

// cuDNN loads each kernel that it has compiled.
#define MAKES(name)             \
    int name(void** handle) {   \
        *handle = (void*)&name; \
        return 0;               \
    }
MAKES(cuLibraryLoadData)
MAKES(cuLibraryGetKernel)
RETURNS(0, cuKernelSetAttribute)
RETURNS(0, cuLibraryUnload)

// It only wants these to be there. 100 is CUDA_ERROR_NO_DEVICE.
RETURNS(100, cuCtxGetCurrent)
RETURNS(100, cuCtxGetLimit)
RETURNS(100, cuCtxPopCurrent)
RETURNS(100, cuCtxPushCurrent)
RETURNS(100, cuDeviceGet)
RETURNS(100, cuDeviceGetCount)
RETURNS(100, cuGetErrorName)
RETURNS(100, cuGetErrorString)
RETURNS(100, cuKernelGetAttribute)
RETURNS(100, cuKernelGetFunction)
RETURNS(100, cuLaunchCooperativeKernel)
RETURNS(100, cuLaunchKernel)
RETURNS(100, cuLaunchKernelEx)
RETURNS(100, cuLibraryLoadFromFile)
RETURNS(100, cuLinkAddData)
RETURNS(100, cuLinkComplete)
RETURNS(100, cuLinkCreate)
RETURNS(100, cuLinkDestroy)
RETURNS(100, cuModuleGetFunction)
RETURNS(100, cuModuleLoadData)
RETURNS(100, cuModuleUnload)
RETURNS(100, cuOccupancyMaxPotentialClusterSize)
RETURNS(100, cuStreamGetCtx)
RETURNS(100, cuTensorMapEncodeIm2col)
RETURNS(100, cuTensorMapEncodeTiled)
