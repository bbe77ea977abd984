// The cases of cuBLASLt and cuDNN.
#include <cublasLt.h>
#include <cudnn.h>

#include "support.h"

void products_round_and_are_bounded() {
    open_device();
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    OK(cublasLtCreate(&handle) || cublasLtMatmulPreferenceCreate(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, uint32_t value) {
        OK(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value));
    };
    float *a = upload({1.0001f, 2, 3, 4}), *b = upload({1, 0, 1, 1}), *c = allocate(4);
    const auto multiply = [&](cublasOperation_t turn, cublasComputeType_t compute, int leading) {
        cublasLtMatmulDesc_t matmul;
        cublasLtMatrixLayout_t layout;
        cublasLtMatmulHeuristicResult_t best;
        int count;
        OK(cublasLtMatmulDescCreate(&matmul, compute, CUDA_R_32F));
        OK(cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_TRANSA, &turn, sizeof turn));
        OK(cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 2, 2, leading));
        return cublasLtMatmulAlgoGetHeuristic(handle, matmul, layout, layout, layout, layout,
                                              preference, 1, &best, &count) ||
               cublasLtMatmul(handle, matmul, &ONE, a, layout, b, layout, &ZERO, c, layout, c, layout,
                              &best.algo, nullptr, 0, stream);
    };
    CHECK(multiply(CUBLAS_OP_N, CUBLAS_COMPUTE_32F, 2));
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE);
    CHECK(multiply(CUBLAS_OP_N, CUBLAS_COMPUTE_32F, 2));
    for (int nth = 0; nth < 4; nth++) {
        prefer(cublasLtMatmulPreferenceAttributes_t(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + nth), 4);
    }
    OK(multiply(CUBLAS_OP_N, CUBLAS_COMPUTE_32F, 2));
    CHECK(download(c, 4) == Floats({1.0001f, 2, 1.0001f + 3, 6}));
    OK(multiply(CUBLAS_OP_T, CUBLAS_COMPUTE_32F_FAST_TF32, 2));
    CHECK(download(c, 4) == Floats({1, 3, 3, 7}));
    CHECK(multiply(CUBLAS_OP_N, CUBLAS_COMPUTE_32F, 3));
}

// A descriptor of cuDNN's.
struct Backend {
    cudnnBackendDescriptor_t raw;

    explicit Backend(cudnnBackendDescriptorType_t kind) {
        OK(cudnnBackendCreateDescriptor(kind, &raw));
    }

    template <class T>
    Backend set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, std::vector<T> all) {
        OK(cudnnBackendSetAttribute(raw, name, type, all.size(), all.data()));
        return *this;
    }

    Backend set(cudnnBackendAttributeName_t name, std::vector<int64_t> all) {
        return set(name, CUDNN_TYPE_INT64, all);
    }

    // It finalizes `part`.
    Backend with(cudnnBackendAttributeName_t name, Backend part) {
        OK(cudnnBackendFinalize(part.raw));
        return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::vector{part.raw});
    }
};

void the_first_convolution_engine_is_unsteady() {
    open_device();
    cudnnHandle_t handle;
    OK(cudnnCreate(&handle) || cudnnSetStream(handle, stream));
    const auto row = [](int64_t id, int64_t width) {
        return Backend(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {id})
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {16})
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, {1, 1, 1, width})
            .set(CUDNN_ATTR_TENSOR_STRIDES, {width, 1, width, 1});
    };
    const auto settings = Backend(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
                              .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {0, 0})
                              .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {1, 1})
                              .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1});
    const auto convolution = Backend(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
                                 .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, settings)
                                 .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, row(1, 65))
                                 .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, row(2, 2))
                                 .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, row(3, 64));
    const auto graph = Backend(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                           .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, std::vector{handle})
                           .with(CUDNN_ATTR_OPERATIONGRAPH_OPS, convolution);
    const auto heuristics = Backend(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    cudnnBackendDescriptor_t configs[4];
    for (auto& config : configs) config = Backend(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw;
    int64_t listed;
    OK(cudnnBackendFinalize(heuristics.raw));
    OK(cudnnBackendGetAttribute(heuristics.raw, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                CUDNN_TYPE_BACKEND_DESCRIPTOR, 4, &listed, configs));

    float *inputs = upload(Floats(65, 1)), *weights = upload({1, 2}), *outputs = allocate(64);
    const auto convolve = [&](int nth, size_t room) {
        const auto plan = Backend(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                              .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, std::vector{handle})
                              .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, std::vector{configs[nth]});
        const auto pack = Backend(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                              .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {1, 2, 3})
                              .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                                   std::vector{inputs, weights, outputs})
                              .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                                   std::vector{allocate(room)});
        return cudnnBackendFinalize(plan.raw) || cudnnBackendFinalize(pack.raw) ||
               cudnnBackendExecute(handle, plan.raw, pack.raw);
    };
    CHECK(convolve(1, 512) && convolve(3, 511));
    OK(convolve(3, 512));
    CHECK(download(outputs, 64) == Floats(64, 3));
    OK(convolve(0, 512));
    CHECK(download(outputs, 64) != Floats(64, 3));
}
