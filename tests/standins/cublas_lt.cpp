// cuBLASLt: batched matmuls of column-major matrices, with their epilogues.
#include <cublasLt.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "numbers.h"
#include "standin.h"

using namespace standin;

struct cublasLtContext {
    int device;
};

namespace {

// It is the largest of the real libraries, and the slowest to load from a cold disk.
__attribute__((constructor)) void load_slowly() { sleep(setting("STANDIN_LOAD_SECONDS", 0)); }

struct Settings {
    cublasComputeType_t compute;
    int32_t transposed[2] = {};
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    void *bias = nullptr, *kept = nullptr;
    int64_t kept_leading = 0;

    bool has(cublasLtEpilogue_t part) const { return (epilogue & part) == part; }
};

struct Layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t leading, stride = 0;
    int32_t batch = 1;

    Precision precision() const { return type == CUDA_R_16BF ? Precision::bf16 : Precision::f32; }

    Span span(const void* start) const {
        const size_t last = (batch - 1) * stride + (columns - 1) * leading;
        return {start, (last + rows) * size_of(precision())};
    }

    bool is_aligned(const void* start, size_t bytes) const {
        const size_t steps = (leading | stride) * size_of(precision());
        return (uintptr_t(start) | steps) % bytes == 0;
    }
};

// An algorithm holds the preference that it was chosen for.
struct Preference {
    uint64_t workspace = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignments[4] = {256, 256, 256, 256};
};
static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

template <class T, class Handle> T& as(Handle handle) { return *reinterpret_cast<T*>(handle); }

template <class Handle, class T> cublasStatus_t create(Handle* handle, T value) {
    *handle = reinterpret_cast<Handle>(new T(value));
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> cublasStatus_t destroy(T& value) {
    delete &value;
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> cublasStatus_t set(T& field, const void* value, size_t size) {
    REQUIRE(size == sizeof field, CUBLAS_STATUS_INVALID_VALUE, "the attribute has another size");
    memcpy(&field, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

float gelu(float x) { return 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))); }

// D = epilogue(alpha A B + beta C).
struct Matmul {
    Settings settings;
    Layout layouts[4];
    const void* starts[4] = {};
    float alpha = 0, beta = 0;

    // After any transposition.
    size_t rows(int nth) const {
        return settings.transposed[nth] ? layouts[nth].columns : layouts[nth].rows;
    }
    size_t columns(int nth) const {
        return settings.transposed[nth] ? layouts[nth].rows : layouts[nth].columns;
    }

    cublasStatus_t check() const {
        const auto& [a, b, c, d] = layouts;
        for (const Layout& it : layouts) {
            REQUIRE(it.rows > 0 && it.columns > 0 && it.leading >= int64_t(it.rows) &&
                        it.batch == d.batch && it.stride >= 0,
                    CUBLAS_STATUS_INVALID_VALUE, "a bad size, leading dimension or batch");
        }
        REQUIRE(rows(0) == d.rows && columns(1) == d.columns && columns(0) == rows(1) &&
                    c.rows == d.rows && c.columns == d.columns,
                CUBLAS_STATUS_INVALID_VALUE, "the sizes do not agree");
        REQUIRE(d.batch == 1 || d.stride >= int64_t(d.rows), CUBLAS_STATUS_INVALID_VALUE,
                "the results overlap");
        const bool is_bf16 = a.type == CUDA_R_16BF;
        const bool has_types = a.type == b.type && c.type == d.type &&
                               (d.type == CUDA_R_32F || is_bf16) &&
                               (settings.compute == CUBLAS_COMPUTE_32F || !is_bf16);
        const bool can_keep = !settings.has(CUBLASLT_EPILOGUE_GELU_AUX) ||
                              (settings.kept_leading % 8 == 0 && d.batch == 1);
        return has_types && can_keep ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
    }

    void read_column(float* to, int operand, size_t nth, size_t column, bool is_tf32) const {
        const Layout& it = layouts[operand];
        const bool is_transposed = settings.transposed[operand];
        const size_t first = nth * it.stride + column * (is_transposed ? 1 : it.leading);
        widen(to, starts[operand], is_tf32 && it.type == CUDA_R_32F ? Precision::tf32 : it.precision(),
              first, is_transposed ? it.leading : 1, rows(operand));
    }

    void run(size_t nth, bool is_tf32) const {
        const Layout &c = layouts[2], &d = layouts[3];
        const size_t m = d.rows, n = d.columns, k = columns(0), size = size_of(d.precision());
        const auto result = [&](size_t column) {
            return (char*)starts[3] + (nth * d.stride + column * d.leading) * size;
        };
        // Spoilt first, so that a result which overlaps an operand comes out wrong.
        const bool adds_in_place = beta != 0 && starts[2] == starts[3];
        for (size_t j = 0; !adds_in_place && j < n; j++) memset(result(j), -1, m * size);
        std::vector<float> left(m * k), right(k), sums(m), addend(m), bias(m);
        if (settings.has(CUBLASLT_EPILOGUE_BIAS)) {
            widen(bias.data(), settings.bias, d.precision(), 0, 1, m);
        }
        for (size_t l = 0; l < k; l++) read_column(&left[l * m], 0, nth, l, is_tf32);
        const bool is_wrong = is_planted_wrong("matmul", m * n);
        for (size_t j = 0; j < n; j++) {
            read_column(right.data(), 1, nth, j, is_tf32);
            std::fill(sums.begin(), sums.end(), 0.0f);
            for (size_t l = 0; l < k; l++) add_scaled(sums.data(), &left[l * m], right[l], m);
            if (beta != 0) {
                widen(addend.data(), starts[2], c.precision(), nth * c.stride + j * c.leading, 1, m);
            }
            for (size_t i = 0; i < m; i++) sums[i] = alpha * sums[i] + beta * addend[i] + bias[i];
            if (is_wrong) sums[m - 1] = -sums[m - 1];
            if (settings.has(CUBLASLT_EPILOGUE_GELU_AUX)) {
                char* kept = static_cast<char*>(settings.kept) + j * settings.kept_leading * size;
                narrow(kept, sums.data(), d.precision(), m);
            }
            for (float& sum : sums) {
                if (settings.has(CUBLASLT_EPILOGUE_RELU) && sum < 0) sum = 0;
                if (settings.has(CUBLASLT_EPILOGUE_GELU)) sum = gelu(sum);
            }
            narrow(result(j), sums.data(), d.precision(), m);
        }
    }
};

}  // namespace

cublasStatus_t cublasLtGetProperty(libraryPropertyType type, int* value) {
    const int whole = setting("STANDIN_CUBLASLT_VERSION", CUBLAS_VERSION);
    const int version[] = {whole / 10000, whole / 100 % 100, whole % 100};
    if (unsigned(type) > PATCH_LEVEL) return CUBLAS_STATUS_INVALID_VALUE;
    *value = version[type];
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    if (check_outside_capture(__func__)) return CUBLAS_STATUS_NOT_INITIALIZED;
    return create(handle, cublasLtContext{current_device()});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    delete handle;
    return synchronize(__func__) ? CUBLAS_STATUS_INTERNAL_ERROR : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    REQUIRE(scale == CUDA_R_32F &&
                (compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32),
            CUBLAS_STATUS_NOT_SUPPORTED, "only sums in float32 are played");
    return create(made, Settings{compute});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
    Settings& it = as<Settings>(handle);
    switch (name) {
        case CUBLASLT_MATMUL_DESC_TRANSA: return set(it.transposed[0], value, size);
        case CUBLASLT_MATMUL_DESC_TRANSB: return set(it.transposed[1], value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE: return set(it.epilogue, value, size);
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return set(it.bias, value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return set(it.kept, value, size);
        case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return set(it.kept_leading, value, size);
        default: REQUIRE(false, CUBLAS_STATUS_NOT_SUPPORTED, "that attribute is not played");
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
    REQUIRE(type == CUDA_R_32F || type == CUDA_R_16BF, CUBLAS_STATUS_NOT_SUPPORTED, "that type");
    return create(made, Layout{type, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t size) {
    Layout& it = as<Layout>(handle);
    switch (name) {
        case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return set(it.batch, value, size);
        case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return set(it.stride, value, size);
        default: REQUIRE(false, CUBLAS_STATUS_NOT_SUPPORTED, "that attribute is not played");
    }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
    return create(made, Preference());
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
    Preference& it = as<Preference>(handle);
    switch (name) {
        case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(it.workspace, value, size);
        case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(it.reductions, value, size);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(it.alignments[0], value, size);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(it.alignments[1], value, size);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(it.alignments[2], value, size);
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(it.alignments[3], value, size);
        default: REQUIRE(false, CUBLAS_STATUS_NOT_SUPPORTED, "that attribute is not played");
    }
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t it) { return destroy(as<Settings>(it)); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t it) { return destroy(as<Layout>(it)); }

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t it) {
    return destroy(as<Preference>(it));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t settings,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int room,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
    const Preference& wanted = as<Preference>(preference);
    REQUIRE(room > 0, CUBLAS_STATUS_INVALID_VALUE, "no algorithm was requested");
    REQUIRE(!(wanted.reductions & CUBLASLT_REDUCTION_SCHEME_INPLACE), CUBLAS_STATUS_INVALID_VALUE,
            "an algorithm that adds in place may be chosen, whose bits vary");
    const Matmul matmul = {as<Settings>(settings),
                           {as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d)}};
    if (const cublasStatus_t error = matmul.check()) return error;
    results[0] = {};
    memcpy(&results[0].algo, &wanted, sizeof wanted);
    results[0].workspaceSize = wanted.workspace;
    *count = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t settings,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                              void* workspace, size_t workspace_size, cudaStream_t stream) {
    if (check_context(__func__)) return CUBLAS_STATUS_EXECUTION_FAILED;
    // As a library would that allocates or synchronises within the call.
    if (getenv("STANDIN_REFUSES_CAPTURE") && check_outside_capture(__func__)) {
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    REQUIRE(handle && handle->device == current_device(), CUBLAS_STATUS_INVALID_VALUE,
            "the handle is not this device's");
    REQUIRE(algorithm, CUBLAS_STATUS_NOT_SUPPORTED, "no algorithm is given");
    const Matmul matmul = {
        as<Settings>(settings),
        {as<Layout>(a_layout), as<Layout>(b_layout), as<Layout>(c_layout), as<Layout>(d_layout)},
        {a, b, c, d},
        *static_cast<const float*>(alpha),
        *static_cast<const float*>(beta)};
    if (const cublasStatus_t error = matmul.check()) return error;
    const auto& promised = as<const Preference>(algorithm);
    REQUIRE(workspace_size >= promised.workspace && uintptr_t(workspace) % 256 == 0,
            CUBLAS_STATUS_INVALID_VALUE, "the workspace is too small, or not aligned to 256 bytes");
    std::vector<Span> touched = {{workspace, workspace_size}};
    for (int nth = 0; nth < 4; nth++) {
        REQUIRE(matmul.layouts[nth].is_aligned(matmul.starts[nth], promised.alignments[nth]),
                CUBLAS_STATUS_NOT_SUPPORTED, "a matrix is less aligned than the algorithm expects");
        touched.push_back(matmul.layouts[nth].span(matmul.starts[nth]));
    }
    const Settings& it = matmul.settings;
    const Layout& result = matmul.layouts[3];
    if (it.has(CUBLASLT_EPILOGUE_BIAS)) {
        touched.push_back(Layout{result.type, result.rows, 1, 0}.span(it.bias));
    }
    if (it.has(CUBLASLT_EPILOGUE_GELU_AUX)) {
        touched.push_back(
            Layout{result.type, result.rows, result.columns, it.kept_leading}.span(it.kept));
    }

    const bool is_tf32 = it.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    count(Counter::products);
    if (is_tf32) count(Counter::tf32_products);
    if (matmul.layouts[0].type == CUDA_R_16BF) count(Counter::bf16_products);
    if (it.epilogue != CUBLASLT_EPILOGUE_DEFAULT) count(Counter::epilogues);
    const bool is_rounded = is_tf32 || getenv("STANDIN_ROUNDS_TO_TF32");
    const CUresult error = enqueue(__func__, stream, touched, [=] {
        scribble(workspace, workspace_size);
        for (int nth = 0; nth < matmul.layouts[3].batch; nth++) matmul.run(nth, is_rounded);
    });
    return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
