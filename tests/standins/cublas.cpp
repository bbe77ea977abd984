// cuBLAS: batched products of column-major matrices.
#include <cublas_v2.h>

#include <algorithm>

#include "numbers.h"
#include "standin.h"

using namespace standin;

struct cublasContext {
    int device;
    CUstream stream = nullptr;
    void* workspace = nullptr;
    size_t workspace_size = 0;
};

namespace {

// `rows` and `columns` are those after any transposition.
struct Matrices {
    const void* start;
    Precision precision;
    bool is_transposed;
    int rows, columns, leading;
    long long stride;

    int stored_rows() const { return is_transposed ? columns : rows; }
    int stored_columns() const { return is_transposed ? rows : columns; }

    bool is_valid() const {
        return leading >= std::max(stored_rows(), 1) && stride >= 0 &&
               uintptr_t(start) % size_of(precision) == 0;
    }

    Span span(size_t batch) const {
        if (rows == 0 || columns == 0) return {start, 0};
        const size_t last = (batch - 1) * stride + size_t(stored_columns() - 1) * leading;
        return {start, (last + stored_rows()) * size_of(precision)};
    }

    void read_column(float* to, size_t nth, size_t column) const {
        const size_t first = nth * stride + column * (is_transposed ? 1 : leading);
        widen(to, start, precision, first, is_transposed ? leading : 1, rows);
    }
};

struct Product {
    Matrices a, b, c;
    float alpha, beta;

    float* result(size_t nth, size_t column) const {
        return static_cast<float*>(const_cast<void*>(c.start)) + nth * c.stride +
               column * c.leading;
    }

    void run(size_t nth) const {
        const size_t m = c.rows, n = c.columns, k = a.columns;
        const bool is_wrong = is_planted_wrong("matmul", m * n);
        // Spoilt first, so that a result which overlaps an operand comes out wrong.
        for (size_t j = 0; beta == 0 && j < n; j++) std::fill_n(result(nth, j), m, NAN);
        std::vector<float> left(m * k), right(k), sums(m);
        for (size_t l = 0; l < k; l++) a.read_column(&left[l * m], nth, l);
        for (size_t j = 0; j < n; j++) {
            b.read_column(right.data(), nth, j);
            std::fill(sums.begin(), sums.end(), 0.0f);
            for (size_t l = 0; l < k; l++) add_scaled(sums.data(), &left[l * m], right[l], m);
            float* to = result(nth, j);
            for (size_t i = 0; i < m; i++) to[i] = alpha * sums[i] + (beta == 0 ? 0 : beta * to[i]);
            if (is_wrong) to[m - 1] = -to[m - 1];
        }
    }
};

}  // namespace

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
    switch (type) {
        case MAJOR_VERSION: *value = CUBLAS_VER_MAJOR; return CUBLAS_STATUS_SUCCESS;
        case MINOR_VERSION: *value = CUBLAS_VER_MINOR; return CUBLAS_STATUS_SUCCESS;
        case PATCH_LEVEL: *value = CUBLAS_VER_PATCH; return CUBLAS_STATUS_SUCCESS;
        default: return CUBLAS_STATUS_INVALID_VALUE;
    }
}

const char* cublasGetStatusName(cublasStatus_t status) {
    switch (status) {
        case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
        case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
        case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
        case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
        default: return "another status";
    }
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    if (check_outside_capture(__func__)) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{current_device()};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    delete handle;
    return synchronize(__func__) ? CUBLAS_STATUS_INTERNAL_ERROR : CUBLAS_STATUS_SUCCESS;
}

// Like the real one, it forgets the workspace.
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = {handle->device, stream};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t size) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    REQUIRE(uintptr_t(workspace) % 256 == 0 && is_on_device(handle->device, {workspace, size}),
            CUBLAS_STATUS_INVALID_VALUE, "the workspace is not device memory aligned to 256 bytes");
    *handle = {handle->device, handle->stream, workspace, size};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_operation,
                                          cublasOperation_t b_operation, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type,
                                          int a_leading, long long a_stride, const void* b,
                                          cudaDataType b_type, int b_leading, long long b_stride,
                                          const void* beta, void* c, cudaDataType c_type,
                                          int c_leading, long long c_stride, int batch,
                                          cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (check_context(__func__)) return CUBLAS_STATUS_EXECUTION_FAILED;
    // As a library would that allocates or synchronises within the call.
    if (getenv("STANDIN_REFUSES_CAPTURE") && check_outside_capture(__func__)) {
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    REQUIRE(handle->device == current_device(), CUBLAS_STATUS_INVALID_VALUE,
            "another device's handle");
    const bool is_bf16 = a_type == CUDA_R_16BF, is_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    REQUIRE(a_type == b_type && (is_bf16 || a_type == CUDA_R_32F) && c_type == CUDA_R_32F &&
                (compute == CUBLAS_COMPUTE_32F || (is_tf32 && !is_bf16)),
            CUBLAS_STATUS_NOT_SUPPORTED, "that combination of types");
    REQUIRE(algorithm == CUBLAS_GEMM_DEFAULT, CUBLAS_STATUS_NOT_SUPPORTED, "that algorithm");
    REQUIRE(unsigned(a_operation) <= CUBLAS_OP_C && unsigned(b_operation) <= CUBLAS_OP_C &&
                std::min({m, n, k, batch}) >= 0 && alpha && beta,
            CUBLAS_STATUS_INVALID_VALUE, "a bad operation, size or scalar");

    const bool is_rounded = is_tf32 || getenv("STANDIN_ROUNDS_TO_TF32");
    const Precision precision = is_bf16      ? Precision::bf16
                                : is_rounded ? Precision::tf32
                                             : Precision::f32;
    const Product product = {{a, precision, a_operation != CUBLAS_OP_N, m, k, a_leading, a_stride},
                             {b, precision, b_operation != CUBLAS_OP_N, k, n, b_leading, b_stride},
                             {c, Precision::f32, false, m, n, c_leading, c_stride},
                             *static_cast<const float*>(alpha),
                             *static_cast<const float*>(beta)};
    REQUIRE(product.a.is_valid() && product.b.is_valid() && product.c.is_valid(),
            CUBLAS_STATUS_INVALID_VALUE, "a bad leading dimension, stride or alignment");
    if (m == 0 || n == 0 || batch == 0) return CUBLAS_STATUS_SUCCESS;
    REQUIRE(batch == 1 || c_stride >= m, CUBLAS_STATUS_INVALID_VALUE, "the results overlap");

    count(Counter::products);
    if (is_tf32) count(Counter::tf32_products);
    if (is_bf16) count(Counter::bf16_products);
    const std::vector<Span> touched = {product.a.span(batch),
                                       product.b.span(batch),
                                       product.c.span(batch),
                                       {handle->workspace, handle->workspace_size}};
    const CUresult error = enqueue(__func__, handle->stream, touched, [=, settings = *handle] {
        scribble(settings.workspace, settings.workspace_size);
        for (int nth = 0; nth < batch; nth++) product.run(nth);
    });
    return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
