// The operations that attention is made of, one after another, on whole tensors.
#include <algorithm>
#include <cmath>

#include "descriptor.h"

namespace standin {
namespace {

// In row-major order, whatever the tensor's strides.
using Values = std::vector<float>;

// Calls `visit` with each place in row-major order, and its index.
template <class Visit> void each(const Four& sizes, Visit visit) {
    size_t nth = 0;
    for (Four at = {}; at[0] < sizes[0]; at[0]++)
        for (at[1] = 0; at[1] < sizes[1]; at[1]++)
            for (at[2] = 0; at[2] < sizes[2]; at[2]++)
                for (at[3] = 0; at[3] < sizes[3]; at[3]++) visit(nth++, at);
}

size_t offset(const Four& at, const Four& strides) {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3];
}

// The element of a smaller tensor that neighbours in a larger one share.
size_t shared_by(const Four& at, const Four& larger, const Four& smaller) {
    size_t nth = 0;
    for (int axis = 0; axis < 4; axis++) {
        nth = nth * smaller[axis] + at[axis] / (larger[axis] / smaller[axis]);
    }
    return nth;
}

bool divides(const Tensor& smaller, const Tensor& larger, int axes = 4) {
    for (int axis = 0; axis < axes; axis++) {
        if (larger.sizes[axis] % smaller.sizes[axis]) return false;
    }
    return true;
}

Values load(const Tensor& tensor, const void* from, Precision precision) {
    Values values(tensor.count());
    each(tensor.sizes, [&](size_t nth, const Four& at) {
        widen(&values[nth], from, precision, offset(at, tensor.strides), 1, 1);
    });
    return values;
}

void store(const Tensor& tensor, const Values& values, void* to, Precision precision) {
    each(tensor.sizes, [&](size_t nth, const Four& at) {
        char* place = static_cast<char*>(to) + offset(at, tensor.strides) * size_of(precision);
        narrow(place, &values[nth], precision, 1);
    });
}

Values rounded(Values values) {
    std::vector<uint16_t> halves(values.size());
    narrow(halves.data(), values.data(), Precision::bf16, values.size());
    widen(values.data(), halves.data(), Precision::bf16, 0, 1, values.size());
    return values;
}

// Tensor cores take bfloat16, whatever type a virtual operand claims.
Values multiply(const std::vector<Tensor>& tensors, const Values& a, const Values& b) {
    const auto [batch, heads, rows, columns] = tensors[2].sizes;
    const int64_t depth = tensors[0].sizes[3], sharing = heads / tensors[1].sizes[1];
    const Values left = rounded(a), right = rounded(b);
    Values sums(tensors[2].count());
    for (int64_t row = 0; row < batch * heads * rows; row++) {
        const float* matrix = &right[row / rows / sharing * depth * columns];
        for (int64_t k = 0; k < depth; k++) {
            add_scaled(&sums[row * columns], matrix + k * columns, left[row * depth + k], columns);
        }
    }
    return sums;
}

float pointwise(cudnnPointwiseMode_t mode, const float (&x)[3]) {
    switch (mode) {
        case CUDNN_POINTWISE_ADD: return x[0] + x[1];
        case CUDNN_POINTWISE_SUB: return x[0] - x[1];
        case CUDNN_POINTWISE_MUL: return x[0] * x[1];
        case CUDNN_POINTWISE_DIV: return x[0] / x[1];
        case CUDNN_POINTWISE_EXP: return std::exp(x[0]);
        case CUDNN_POINTWISE_LOG: return std::log(x[0]);
        case CUDNN_POINTWISE_CMP_GE: return x[0] >= x[1];
        case CUDNN_POINTWISE_BINARY_SELECT: return x[2] != 0 ? x[0] : x[1];
        default: complain("cudnnBackendExecute", "that pointwise mode is not played"); abort();
    }
}

// Between 0 and 1. It is not cuDNN's generator.
double uniform(uint64_t seed, uint64_t nth) {
    uint64_t bits = seed + nth * 0x9e3779b97f4a7c15;
    for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    return (bits >> 11) * 0x1p-53;
}

struct Interpreter {
    const Pointers& pointers;
    std::map<int64_t, Values> known = {};

    const Values& operator[](const Tensor& tensor) {
        if (!known.count(tensor.id)) {
            known[tensor.id] = load(tensor, pointers.at(tensor.id), tensor.precision());
        }
        return known[tensor.id];
    }

    Values compute(const Operation& operation) {
        const auto& [descriptor, settings, tensors] = operation;
        const Tensor &first = tensors[0], &made = tensors.back();
        Values result(made.count());
        switch (descriptor->kind) {
            case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
                return multiply(tensors, (*this)[first], (*this)[tensors[1]]);
            case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: {
                Values memory(first.extent());
                store(first, (*this)[first], memory.data(), Precision::f32);
                return load(made, memory.data(), Precision::f32);
            }
            case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: {
                const bool is_sum = settings->one<cudnnReduceTensorOp_t>(
                                        CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_ADD;
                std::fill(result.begin(), result.end(), is_sum ? 0 : -INFINITY);
                const Values& terms = (*this)[first];
                each(first.sizes, [&, sizes = first.sizes](size_t nth, const Four& at) {
                    float& total = result[shared_by(at, sizes, made.sizes)];
                    total = is_sum ? total + terms[nth] : std::max(total, terms[nth]);
                });
                return result;
            }
            case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: {
                const auto share = settings->one<double>(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY);
                const auto seed = *static_cast<const uint64_t*>(pointers.at(first.id));
                const auto start = *static_cast<const uint64_t*>(pointers.at(tensors[1].id));
                for (size_t nth = 0; nth < result.size(); nth++) {
                    result[nth] = uniform(seed, start + nth) < share;
                }
                return result;
            }
            default: return map(operation);
        }
    }

    Values map(const Operation& operation) {
        const auto mode = operation.settings->one<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
        const auto axis = operation.settings->one<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
        const auto& tensors = operation.tensors;
        std::vector<const Values*> inputs;
        for (size_t k = 0; k + 1 < tensors.size(); k++) inputs.push_back(&(*this)[tensors[k]]);
        Values result(tensors.back().count());
        each(tensors.back().sizes, [&](size_t nth, const Four& at) {
            float x[3] = {};
            for (size_t k = 0; k < inputs.size(); k++) {
                x[k] = (*inputs[k])[shared_by(at, tensors.back().sizes, tensors[k].sizes)];
            }
            result[nth] = mode == CUDNN_POINTWISE_GEN_INDEX ? at[axis] : pointwise(mode, x);
        });
        return result;
    }
};

}  // namespace

bool is_consistent(const Operation& operation) {
    const auto& tensors = operation.tensors;
    const Tensor &first = tensors[0], &made = tensors.back();
    switch (operation.descriptor->kind) {
        case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: {
            const Four a = first.sizes, b = tensors[1].sizes;
            return a[0] == b[0] && divides(tensors[1], first, 2) && a[3] == b[2] &&
                   made.sizes == Four{a[0], a[1], a[2], b[3]};
        }
        case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: return first.extent() == made.extent();
        case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: return divides(made, first);
        default:
            return std::all_of(tensors.begin(), tensors.end(),
                               [&](const Tensor& input) { return divides(input, made); });
    }
}

void interpret(const std::vector<Operation>& operations, const Pointers& pointers) {
    Interpreter interpreter{pointers};
    for (const Operation& operation : operations) {
        const Tensor& made = operation.tensors.back();
        Values values = interpreter.compute(operation);
        if (!made.is_virtual) {
            if (is_planted_wrong("attention", values.size())) values.front() += 1;
            store(made, values, pointers.at(made.id), made.precision());
        }
        const bool is_bf16 = made.precision() == Precision::bf16;
        interpreter.known[made.id] = is_bf16 ? rounded(std::move(values)) : std::move(values);
    }
}

}  // namespace standin
