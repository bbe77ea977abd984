// cuDNN: two-dimensional convolution in NHWC, and its two gradients.
#include <cudnn.h>
#include <dlfcn.h>
#include <sys/random.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include "numbers.h"
#include "standin.h"

using namespace standin;

namespace {

// For a filter, `n` counts the outputs and `c` the inputs of one group.
struct Tensor {
    cudnnDataType_t type = CUDNN_DATA_FLOAT;
    int n = 0, c = 0, h = 0, w = 0;

    size_t count() const { return size_t(n) * c * h * w; }
    size_t offset(size_t nth, int row, int column) const {
        return ((nth * h + row) * w + column) * c;
    }
};

struct Axis {
    int padding = 0, stride = 0, dilation = 0;

    int input(int output, int tap) const { return output * stride - padding + tap * dilation; }
    int outputs(int inputs, int taps) const {
        const int room = inputs + 2 * padding - ((taps - 1) * dilation + 1);
        return room < 0 ? 0 : room / stride + 1;
    }
};

}  // namespace

struct cudnnContext {
    int device;
    CUstream stream = nullptr;
};

struct cudnnTensorStruct : Tensor {};
struct cudnnFilterStruct : Tensor {};

struct cudnnConvolutionStruct {
    Axis down, across;
    int groups = 1;
    cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace {

// A pass is named after the tensor that it writes.
enum Role { X, W, Y };

// Every pass numbers its algorithms alike, and supports no others.
enum { UNSTEADY, STEADY, UNSUPPORTED };

struct Problem {
    Role written;
    Tensor tensors[3];
    cudnnConvolutionStruct convolution;

    bool is_consistent() const {
        const auto& [x, w, y] = tensors;
        return x.n > 0 && w.n > 0 && convolution.down.stride > 0 && x.type == w.type &&
               x.type == y.type && x.n == y.n && x.c == w.c * convolution.groups && y.c == w.n &&
               w.n % convolution.groups == 0 && y.h == convolution.down.outputs(x.h, w.h) &&
               y.w == convolution.across.outputs(x.w, w.w);
    }

    bool supports(int algorithm) const {
        const bool is_dilated = convolution.down.dilation > 1 || convolution.across.dilation > 1;
        return algorithm == UNSTEADY || (algorithm == STEADY && !(written == W && is_dilated));
    }

    size_t workspace_size(cudnnMathType_t math) const {
        const bool has_tensor_ops = math != CUDNN_DEFAULT_MATH && math != CUDNN_FMA_MATH;
        return tensors[written].count() * sizeof(float) + (has_tensor_ops ? 2048 : 1024);
    }

    // As on Ampere and later, only CUDNN_FMA_MATH keeps float32 from becoming TF32.
    Precision precision() const {
        if (tensors[X].type == CUDNN_DATA_BFLOAT16) return Precision::bf16;
        return convolution.math == CUDNN_FMA_MATH ? Precision::f32 : Precision::tf32;
    }

    // Adds the terms that join one output position to one tap of every filter.
    void add_tap(float* input, float* tap, float* output) const {
        const Tensor& w = tensors[W];
        const int group_size = w.n / convolution.groups;
        for (int k = 0; k < w.n; k++) {
            float* channels = input + k / group_size * w.c;
            float* weights = tap + w.offset(k, 0, 0);
            if (written == Y) output[k] += dot(channels, weights, w.c);
            if (written == X) add_scaled(channels, weights, output[k], w.c);
            if (written == W) add_scaled(weights, channels, output[k], w.c);
        }
    }

    void accumulate(std::vector<float> (&values)[3]) const {
        const auto& [x, w, y] = tensors;
        for (size_t at = 0; at < y.count() / y.c; at++) {
            const int nth = at / y.w / y.h, p = at / y.w % y.h, q = at % y.w;
            for (int tap = 0; tap < w.h * w.w; tap++) {
                const int row = convolution.down.input(p, tap / w.w);
                const int column = convolution.across.input(q, tap % w.w);
                if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
                add_tap(&values[X][x.offset(nth, row, column)], &values[W][tap * w.c],
                        &values[Y][at * y.c]);
            }
        }
    }
};

// Moves sums by about a rounding, differently each time, as atomic additions would.
void jitter(std::vector<float>& sums, Precision precision) {
    unsigned seed = 0;
    if (getrandom(&seed, sizeof seed, 0) < 0) abort();
    const float rounding = precision == Precision::bf16 ? 0x1p-9f : 0x1p-23f;
    for (float& sum : sums) sum *= 1 + rounding * (rand_r(&seed) % 3 - 1);
}

struct Call {
    const void* buffers[3];
    const void *alpha, *beta;
    int algorithm;
    void* workspace;
    size_t workspace_size;
};

void run(const Problem& problem, const Call& call, float alpha, float beta) {
    const Precision precision = problem.precision();
    void* result = const_cast<void*>(call.buffers[problem.written]);
    scribble(call.workspace, call.workspace_size);
    std::vector<float> values[3];
    std::vector<float>& sums = values[problem.written];
    sums.resize(problem.tensors[problem.written].count());
    // Spoilt first, so that a result which overlaps an operand comes out wrong.
    if (beta == 0) scribble(result, sums.size() * size_of(precision));
    for (const Role role : {X, W, Y}) {
        if (role == problem.written) continue;
        values[role].resize(problem.tensors[role].count());
        widen(values[role].data(), call.buffers[role], precision, 0, 1, values[role].size());
    }
    problem.accumulate(values);
    if (call.algorithm == UNSTEADY) jitter(sums, precision);
    const char* const names[] = {"conv-input-gradient", "conv-weight-gradient", "conv"};
    if (is_planted_wrong(names[problem.written], sums.size())) {
        for (size_t at = sums.size() / 2; at < sums.size(); at++) sums[at] *= 1.5f;
    }

    std::vector<float> old(sums.size());
    const Precision stored = precision == Precision::tf32 ? Precision::f32 : precision;
    if (beta != 0) widen(old.data(), result, stored, 0, 1, old.size());
    for (size_t at = 0; at < sums.size(); at++) sums[at] = alpha * sums[at] + beta * old[at];
    narrow(result, sums.data(), stored, sums.size());
}

cudnnStatus_t check_problem(cudnnHandle_t handle, const Problem& problem) {
    if (check_context("cuDNN")) return CUDNN_STATUS_EXECUTION_FAILED;
    REQUIRE(handle && handle->device == current_device(), CUDNN_STATUS_BAD_PARAM,
            "the handle is not this device's");
    REQUIRE(problem.is_consistent(), CUDNN_STATUS_BAD_PARAM, "the descriptors do not agree");
    return CUDNN_STATUS_SUCCESS;
}

// The entries that a careless caller would take come first.
template <class Entry>
cudnnStatus_t list(cudnnHandle_t handle, const Problem& problem, int room, int* listed,
                   Entry* entries) {
    if (const cudnnStatus_t error = check_problem(handle, problem)) return error;
    const auto status = cudnnStatus_t(setting("STANDIN_CUDNN_STATUS", 0));
    const size_t device = current_device();
    if (status && setting("STANDIN_CUDNN_STATUS_DEVICE", device) == device) return status;
    REQUIRE(room > 0, CUDNN_STATUS_BAD_PARAM, "no algorithm was requested");
    const std::pair<int, cudnnMathType_t> offers[] = {{UNSTEADY, CUDNN_TENSOR_OP_MATH},
                                                      {UNSTEADY, CUDNN_DEFAULT_MATH},
                                                      {UNSUPPORTED, CUDNN_DEFAULT_MATH},
                                                      {STEADY, CUDNN_TENSOR_OP_MATH},
                                                      {STEADY, CUDNN_DEFAULT_MATH}};
    *listed = std::min<int>(room, std::size(offers));
    for (int nth = 0; nth < *listed; nth++) {
        const auto [algorithm, math] = offers[nth];
        Entry& entry = entries[nth] = {};
        entry.algo = decltype(entry.algo)(algorithm);
        entry.status =
            problem.supports(algorithm) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
        entry.time = -1;
        entry.memory = problem.supports(algorithm) ? problem.workspace_size(math) : 0;
        entry.determinism = algorithm == UNSTEADY ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC;
        entry.mathType = math;
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t measure(cudnnHandle_t handle, const Problem& problem, int algorithm, size_t* size) {
    if (const cudnnStatus_t error = check_problem(handle, problem)) return error;
    if (!problem.supports(algorithm)) return CUDNN_STATUS_NOT_SUPPORTED;
    *size = problem.workspace_size(problem.convolution.math);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t convolve(cudnnHandle_t handle, const Problem& problem, const Call& call) {
    size_t needed;
    if (const cudnnStatus_t error = measure(handle, problem, call.algorithm, &needed)) return error;
    REQUIRE(call.workspace_size >= needed && uintptr_t(call.workspace) % 16 == 0,
            CUDNN_STATUS_BAD_PARAM, "the workspace is too small, or not aligned to 16 bytes");
    const size_t element = size_of(problem.precision());
    std::vector<Span> touched = {{call.workspace, call.workspace_size}};
    for (const Role role : {X, W, Y}) {
        REQUIRE(uintptr_t(call.buffers[role]) % element == 0, CUDNN_STATUS_BAD_PARAM, "misaligned");
        touched.push_back({call.buffers[role], problem.tensors[role].count() * element});
    }
    count(Counter::convolutions);
    if (problem.precision() == Precision::bf16) count(Counter::bf16_convolutions);
    if (call.algorithm == UNSTEADY) count(Counter::nondeterministic_convolutions);
    const float alpha = *static_cast<const float*>(call.alpha);
    const float beta = *static_cast<const float*>(call.beta);
    const CUresult error = enqueue("cudnnConvolution", handle->stream, touched,
                                   [=] { run(problem, call, alpha, beta); });
    return error ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t describe(Tensor& described, cudnnTensorFormat_t format, Tensor tensor) {
    REQUIRE(format == CUDNN_TENSOR_NHWC &&
                (tensor.type == CUDNN_DATA_FLOAT || tensor.type == CUDNN_DATA_BFLOAT16),
            CUDNN_STATUS_NOT_SUPPORTED, "only NHWC tensors of float32 or bfloat16 are played");
    REQUIRE(std::min({tensor.n, tensor.c, tensor.h, tensor.w}) > 0, CUDNN_STATUS_BAD_PARAM,
            "a dimension is not positive");
    described = tensor;
    return CUDNN_STATUS_SUCCESS;
}

template <class T> cudnnStatus_t create(T** descriptor) {
    *descriptor = new T;
    return CUDNN_STATUS_SUCCESS;
}

template <class T> cudnnStatus_t destroy(T* descriptor) {
    delete descriptor;
    return CUDNN_STATUS_SUCCESS;
}

// Like the real one, it loads a sub-library by name, and aborts if that fails.
cudnnStatus_t load_part(const char* part) {
    if (!dlopen((std::string("libcudnn_") + part + ".so.9").c_str(), RTLD_NOW)) {
        fprintf(stderr, "Invalid handle. Cannot load symbol of libcudnn_%s\n", part);
        abort();
    }
    return CUDNN_STATUS_SUCCESS;
}

using TensorHandle = cudnnTensorDescriptor_t;
using FilterHandle = cudnnFilterDescriptor_t;
using ConvolutionHandle = cudnnConvolutionDescriptor_t;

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

cudnnStatus_t cudnnCreateTensorDescriptor(TensorHandle* tensor) { return create(tensor); }
cudnnStatus_t cudnnCreateFilterDescriptor(FilterHandle* filter) { return create(filter); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(ConvolutionHandle* made) { return create(made); }
cudnnStatus_t cudnnDestroyTensorDescriptor(TensorHandle tensor) { return destroy(tensor); }
cudnnStatus_t cudnnDestroyFilterDescriptor(FilterHandle filter) { return destroy(filter); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(ConvolutionHandle made) { return destroy(made); }

cudnnStatus_t cudnnSetTensor4dDescriptor(TensorHandle tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
    return describe(*tensor, format, {type, n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(FilterHandle filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
    return describe(*filter, format, {type, k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(ConvolutionHandle convolution, int padding_h,
                                              int padding_w, int stride_h, int stride_w,
                                              int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode,
                                              cudnnDataType_t compute) {
    REQUIRE(std::min(padding_h, padding_w) >= 0 &&
                std::min({stride_h, stride_w, dilation_h, dilation_w}) > 0,
            CUDNN_STATUS_BAD_PARAM, "a bad padding, stride or dilation");
    REQUIRE(mode == CUDNN_CROSS_CORRELATION && compute == CUDNN_DATA_FLOAT,
            CUDNN_STATUS_NOT_SUPPORTED, "only cross-correlation in float32 is played");
    convolution->down = {padding_h, stride_h, dilation_h};
    convolution->across = {padding_w, stride_w, dilation_w};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(ConvolutionHandle convolution, int groups) {
    REQUIRE(groups > 0, CUDNN_STATUS_BAD_PARAM, "the count is not positive");
    convolution->groups = groups;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(ConvolutionHandle convolution, cudnnMathType_t math) {
    REQUIRE(unsigned(math) <= CUDNN_FMA_MATH, CUDNN_STATUS_BAD_PARAM, "no such math type");
    convolution->math = math;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, TensorHandle x,
                                                     FilterHandle w, ConvolutionHandle convolution,
                                                     TensorHandle y, int room, int* listed,
                                                     cudnnConvolutionFwdAlgoPerf_t* entries) {
    return list(handle, {Y, {*x, *w, *y}, *convolution}, room, listed, entries);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t handle, FilterHandle w, TensorHandle y, ConvolutionHandle convolution,
    TensorHandle x, int room, int* listed, cudnnConvolutionBwdDataAlgoPerf_t* entries) {
    return list(handle, {X, {*x, *w, *y}, *convolution}, room, listed, entries);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t handle, TensorHandle x, TensorHandle y, ConvolutionHandle convolution,
    FilterHandle w, int room, int* listed, cudnnConvolutionBwdFilterAlgoPerf_t* entries) {
    return list(handle, {W, {*x, *w, *y}, *convolution}, room, listed, entries);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, TensorHandle x,
                                                      FilterHandle w, ConvolutionHandle convolution,
                                                      TensorHandle y,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* size) {
    return measure(handle, {Y, {*x, *w, *y}, *convolution}, algorithm, size);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t handle, FilterHandle w, TensorHandle y, ConvolutionHandle convolution,
    TensorHandle x, cudnnConvolutionBwdDataAlgo_t algorithm, size_t* size) {
    return measure(handle, {X, {*x, *w, *y}, *convolution}, algorithm, size);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t handle, TensorHandle x, TensorHandle y, ConvolutionHandle convolution,
    FilterHandle w, cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* size) {
    return measure(handle, {W, {*x, *w, *y}, *convolution}, algorithm, size);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, TensorHandle x,
                                      const void* x_data, FilterHandle w, const void* w_data,
                                      ConvolutionHandle convolution,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace,
                                      size_t size, const void* beta, TensorHandle y, void* y_data) {
    return convolve(handle, {Y, {*x, *w, *y}, *convolution},
                    {{x_data, w_data, y_data}, alpha, beta, algorithm, workspace, size});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, FilterHandle w,
                                           const void* w_data, TensorHandle y, const void* y_data,
                                           ConvolutionHandle convolution,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace,
                                           size_t size, const void* beta, TensorHandle x,
                                           void* x_data) {
    return convolve(handle, {X, {*x, *w, *y}, *convolution},
                    {{x_data, w_data, y_data}, alpha, beta, algorithm, workspace, size});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             TensorHandle x, const void* x_data, TensorHandle y,
                                             const void* y_data, ConvolutionHandle convolution,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* workspace, size_t size, const void* beta,
                                             FilterHandle w, void* w_data) {
    return convolve(handle, {W, {*x, *w, *y}, *convolution},
                    {{x_data, w_data, y_data}, alpha, beta, algorithm, workspace, size});
}
