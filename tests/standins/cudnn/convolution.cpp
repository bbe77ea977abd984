// Two-dimensional convolution with channels last, and its two gradients.
#include <sys/random.h>

#include <algorithm>

#include "descriptor.h"

namespace standin {
namespace {

bool is_channels_last(const Tensor& tensor) {
    const auto [n, c, h, w] = tensor.sizes;
    return tensor.strides == Four{h * w * c, 1, w * c, c};
}

// Moves sums by about a rounding, differently each time, as atomic additions would.
void jitter(std::vector<float>& sums, Precision precision) {
    unsigned seed = 0;
    if (getrandom(&seed, sizeof seed, 0) < 0) abort();
    const float rounding = precision == Precision::bf16 ? 0x1p-9f : 0x1p-23f;
    for (float& sum : sums) sum *= 1 + rounding * (rand_r(&seed) % 3 - 1);
}

void accumulate(const Convolution& it, std::vector<float> (&values)[3]) {
    const auto [batch, channels, height, width] = it.tensors[X].sizes;
    const auto [filters, depth, taps_down, taps_across] = it.tensors[W].sizes;
    const int64_t down = it.tensors[Y].sizes[2], across = it.tensors[Y].sizes[3];
    const int64_t group_size = filters / (channels / depth), taps = taps_down * taps_across;
    for (int64_t at = 0; at < batch * down * across; at++) {
        const int64_t nth = at / across / down, p = at / across % down, q = at % across;
        float* output = &values[Y][at * filters];
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t row = p * it.stride[0] - it.padding[0] + tap / taps_across * it.dilation[0];
            const int64_t column =
                q * it.stride[1] - it.padding[1] + tap % taps_across * it.dilation[1];
            if (row < 0 || row >= height || column < 0 || column >= width) continue;
            float* pixel = &values[X][((nth * height + row) * width + column) * channels];
            for (int64_t k = 0; k < filters; k++) {
                float* inputs = pixel + k / group_size * depth;
                float* weights = &values[W][(k * taps + tap) * depth];
                if (it.written == Y) output[k] += dot(inputs, weights, depth);
                if (it.written == X) add_scaled(inputs, weights, output[k], depth);
                if (it.written == W) add_scaled(weights, inputs, output[k], depth);
            }
        }
    }
}

}  // namespace

Convolution::Convolution(const Operation& operation)
    : tensors(operation.tensors),
      padding(operation.settings->all<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS)),
      stride(operation.settings->all<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES)),
      dilation(operation.settings->all<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS)) {
    switch (operation.descriptor->kind) {
        case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR: written = Y; break;
        case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR: written = X; break;
        default: written = W;
    }
}

bool Convolution::is_consistent() const {
    if (padding.size() != 2 || stride.size() != 2 || dilation.size() != 2) return false;
    const Four x = tensors[X].sizes, w = tensors[W].sizes, y = tensors[Y].sizes;
    for (const int axis : {0, 1}) {
        const int64_t reach = (w[2 + axis] - 1) * dilation[axis] + 1;
        const int64_t room = x[2 + axis] + 2 * padding[axis] - reach;
        if (room < 0 || stride[axis] < 1 || y[2 + axis] != room / stride[axis] + 1) return false;
    }
    return std::all_of(tensors.begin(), tensors.end(), is_channels_last) && x[0] == y[0] &&
           x[1] % w[1] == 0 && y[1] == w[0] && w[0] % (x[1] / w[1]) == 0;
}

void Convolution::run(const Pointers& pointers, Precision precision, bool is_deterministic) const {
    const Tensor& made = tensors[written];
    // Spoilt first, so that a result which overlaps an operand comes out wrong.
    scribble(pointers.at(made.id), made.bytes());
    std::vector<float> values[3];
    for (const Role role : {X, W, Y}) {
        values[role].resize(tensors[role].count());
        if (role == written) continue;
        widen(values[role].data(), pointers.at(tensors[role].id), precision, 0, 1,
              values[role].size());
    }
    accumulate(*this, values);
    std::vector<float>& sums = values[written];
    if (!is_deterministic) jitter(sums, precision);
    const char* const names[] = {"conv-input-gradient", "conv-weight-gradient", "conv"};
    if (is_planted_wrong(names[written], sums.size())) {
        for (size_t at = sums.size() / 2; at < sums.size(); at++) sums[at] *= 1.5f;
    }
    narrow(pointers.at(made.id), sums.data(), made.precision(), sums.size());
}

}  // namespace standin
