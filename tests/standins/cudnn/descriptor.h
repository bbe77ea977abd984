// cuDNN's descriptors, and the graphs that they make up.
#pragma once

#include <cudnn.h>

#include <array>
#include <cstring>
#include <map>

#include "numbers.h"
#include "standin.h"

struct cudnnContext {
    int device;
    CUstream stream = nullptr;
};

namespace standin {

struct Descriptor;
using Shared = std::shared_ptr<Descriptor>;
using Name = cudnnBackendAttributeName_t;

struct Attribute {
    cudnnBackendAttributeType_t type;
    std::vector<char> bytes;
    std::vector<Shared> descriptors;
};

struct Descriptor {
    cudnnBackendDescriptorType_t kind;
    std::map<Name, Attribute> attributes = {};
    bool is_final = false;

    template <class T> std::vector<T> all(Name name) const {
        const auto found = attributes.find(name);
        if (found == attributes.end()) return {};
        const auto& bytes = found->second.bytes;
        const auto* first = reinterpret_cast<const T*>(bytes.data());
        return {first, first + bytes.size() / sizeof(T)};
    }

    // Zero if it is not set.
    template <class T> T one(Name name) const {
        const auto values = all<T>(name);
        return values.empty() ? T() : values[0];
    }

    // Null if it is not set.
    Shared part(Name name) const {
        const auto found = attributes.find(name);
        const bool is_set = found != attributes.end() && !found->second.descriptors.empty();
        return is_set ? found->second.descriptors[0] : nullptr;
    }
};

using Four = std::array<int64_t, 4>;

struct Tensor {
    int64_t id;
    cudnnDataType_t type;
    Four sizes, strides;
    size_t alignment;
    bool is_virtual, is_by_value;

    explicit Tensor(const Descriptor& descriptor);

    size_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
    // From its first element to its last.
    size_t extent() const;
    Precision precision() const {
        return type == CUDNN_DATA_BFLOAT16 ? Precision::bf16 : Precision::f32;
    }
    size_t bytes() const { return extent() * (type == CUDNN_DATA_INT64 ? 8 : size_of(precision())); }
};

struct Operation {
    Shared descriptor, settings;
    // Its inputs and then its result. A convolution's are the images, the weight and the output.
    std::vector<Tensor> tensors;
};

// Where each tensor lies, by its id.
using Pointers = std::map<int64_t, void*>;

// A convolution is named after the tensor that it writes.
enum Role { X, W, Y };

struct Convolution {
    Role written;
    std::vector<Tensor> tensors;
    std::vector<int64_t> padding, stride, dilation;

    explicit Convolution(const Operation& operation);

    bool is_consistent() const;
    bool is_dilated() const { return dilation[0] > 1 || dilation[1] > 1; }
    void run(const Pointers& pointers, Precision precision, bool is_deterministic) const;
};

// Whether the sizes of its tensors agree, for any operation but a convolution.
bool is_consistent(const Operation& operation);
// Runs such operations, in order.
void interpret(const std::vector<Operation>& operations, const Pointers& pointers);

}  // namespace standin
