// Windows that slide over channels-last images: pooling, and the lowering of a convolution to
// matmuls. A gradient is gathered by the pixel that owns it, never scattered.

// Each pair is for height and width.
struct Windows {
    int batch, channels;
    int image[2], output[2], size[2], stride[2], padding[2], dilation[2];

    // The pixel under a tap of a window, or -1 in the padding.
    __device__ int pixel(int sample, int row, int column, int tap) const {
        const int y = row * stride[0] - padding[0] + tap / size[1] * dilation[0];
        const int x = column * stride[1] - padding[1] + tap % size[1] * dilation[1];
        if (y < 0 || y >= image[0] || x < 0 || x >= image[1]) return -1;
        return (sample * image[0] + y) * image[1] + x;
    }

    __device__ int pixel(int window, int tap) const {
        return pixel(window / output[1] / output[0], window / output[1] % output[0], window % output[1], tap);
    }

    // The window that has a pixel under this tap, or -1.
    __device__ int window(int pixel, int tap) const {
        const int y = pixel / image[1] % image[0] + padding[0] - tap / size[1] * dilation[0];
        const int x = pixel % image[1] + padding[1] - tap % size[1] * dilation[1];
        if (y < 0 || x < 0 || y % stride[0] != 0 || x % stride[1] != 0) return -1;
        if (y / stride[0] >= output[0] || x / stride[1] >= output[1]) return -1;
        return (pixel / image[1] / image[0] * output[0] + y / stride[0]) * output[1] + x / stride[1];
    }

    __device__ int taps() const { return size[0] * size[1]; }
    __device__ u32 windows() const { return batch * output[0] * output[1]; }
    __device__ u32 elements() const { return batch * image[0] * image[1] * channels; }
};

KERNEL pool(float* to, const float* images, Windows w, u32 is_max) {
    FOR_EACH(i, w.windows() * w.channels) {
        float result = is_max ? -INFINITE : 0.0f;
        for (int tap = 0; tap < w.taps(); tap++) {
            const int pixel = w.pixel(i / w.channels, tap);
            if (pixel < 0) continue;
            const float value = images[pixel * w.channels + i % w.channels];
            result = is_max ? maximum(result, value) : result + value;
        }
        to[i] = is_max ? result : result / (float)w.taps();
    }
}

KERNEL average_pool_gradient(float* to, const float* gradient, Windows w) {
    FOR_EACH(i, w.elements()) {
        float sum = 0.0f;
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window >= 0) sum += gradient[window * w.channels + i % w.channels] / (float)w.taps();
        }
        to[i] = sum;
    }
}

INLINE bool holds(float value, float largest) { return value == largest || value != value; }

// A window's first maximum wins.
KERNEL max_pool_gradient(float* to, const float* gradient, const float* images, const float* maxima, Windows w) {
    FOR_EACH(i, w.elements()) {
        const int channel = i % w.channels;
        float sum = 0.0f;
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window < 0) continue;
            const float largest = maxima[window * w.channels + channel];
            bool wins = holds(images[i], largest);
            for (int earlier = 0; wins && earlier < tap; earlier++) {
                const int pixel = w.pixel(window, earlier);
                wins = pixel < 0 || !holds(images[pixel * w.channels + channel], largest);
            }
            if (wins) sum += gradient[window * w.channels + channel];
        }
        to[i] = sum;
    }
}

// Patches lie as [window, channel, tap], so a group's are a block of columns in PyTorch's order.
KERNEL images_to_patches(float* patches, const float* images, Windows w) {
    FOR_EACH(i, w.windows() * w.channels * w.taps()) {
        const int pixel = w.pixel(i / w.taps() / w.channels, i % w.taps());
        patches[i] = pixel < 0 ? 0.0f : images[pixel * w.channels + i / w.taps() % w.channels];
    }
}

KERNEL patches_to_images(float* images, const float* patches, Windows w) {
    FOR_EACH(i, w.elements()) {
        float sum = 0.0f;
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window >= 0) sum += patches[(window * w.channels + i % w.channels) * w.taps() + tap];
        }
        images[i] = sum;
    }
}
