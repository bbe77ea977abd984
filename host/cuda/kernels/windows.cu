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

// `i` is the first of a thread's channels.
#define FOR_EACH_PACK(i, count) FOR_EACH(pack, (count) / LANES) if (const u32 i = pack * LANES; true)

KERNEL pool(ELEMENT* to, const ELEMENT* images, Windows w, u32 is_max) {
    FOR_EACH_PACK(i, w.windows() * w.channels) {
        Floats result = repeated(is_max ? -INFINITE : 0.0f);
        for (int tap = 0; tap < w.taps(); tap++) {
            const int pixel = w.pixel(i / w.channels, tap);
            if (pixel < 0) continue;
            const Floats x = load(images + pixel * w.channels + i % w.channels);
            FOR_EACH_LANE(lane) result[lane] = is_max ? maximum(result[lane], x[lane]) : result[lane] + x[lane];
        }
        FOR_EACH_LANE(lane) result[lane] /= is_max ? 1.0f : (float)w.taps();
        store(to + i, result);
    }
}

KERNEL average_pool_gradient(ELEMENT* to, const ELEMENT* gradient, Windows w) {
    FOR_EACH_PACK(i, w.elements()) {
        Floats sum = repeated(0.0f);
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window < 0) continue;
            const Floats given = load(gradient + window * w.channels + i % w.channels);
            FOR_EACH_LANE(lane) sum[lane] += given[lane] / (float)w.taps();
        }
        store(to + i, sum);
    }
}

// A bit for each lane that holds its window's maximum.
INLINE u32 holders(const Floats& x, const Floats& largest) {
    u32 bits = 0;
    FOR_EACH_LANE(lane) bits |= (u32)(x[lane] == largest[lane] || x[lane] != x[lane]) << lane;
    return bits;
}

// A window's first maximum wins.
KERNEL max_pool_gradient(ELEMENT* to, const ELEMENT* gradient, const ELEMENT* images, const ELEMENT* maxima,
                         Windows w) {
    FOR_EACH_PACK(i, w.elements()) {
        const int channel = i % w.channels;
        const Floats own = load(images + i);
        Floats sum = repeated(0.0f);
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window < 0) continue;
            const Floats largest = load(maxima + window * w.channels + channel);
            u32 wins = holders(own, largest);
            for (int earlier = 0; wins && earlier < tap; earlier++) {
                const int pixel = w.pixel(window, earlier);
                if (pixel >= 0) wins &= ~holders(load(images + pixel * w.channels + channel), largest);
            }
            const Floats given = load(gradient + window * w.channels + channel);
            FOR_EACH_LANE(lane) sum[lane] += wins >> lane & 1 ? given[lane] : 0.0f;
        }
        store(to + i, sum);
    }
}

// Patches lie as [window, group, tap, channel], so a group's are a block of columns in the order of a
// channels-last weight. `each` is the channels of a group.
KERNEL images_to_patches(ELEMENT* patches, const ELEMENT* images, Windows w, u32 each) {
    FOR_EACH_PACK(i, w.windows() * w.channels * w.taps()) {
        const int pixel = w.pixel(i / w.taps() / w.channels, i / each % w.taps());
        const int channel = i / each / w.taps() * each % w.channels + i % each;
        store(patches + i, pixel < 0 ? repeated(0.0f) : load(images + pixel * w.channels + channel));
    }
}

KERNEL patches_to_images(ELEMENT* images, const ELEMENT* patches, Windows w, u32 each) {
    FOR_EACH_PACK(i, w.elements()) {
        const u32 group = i % w.channels / each;
        Floats sum = repeated(0.0f);
        for (int tap = 0; tap < w.taps(); tap++) {
            const int window = w.window(i / w.channels, tap);
            if (window < 0) continue;
            const Floats part = load(patches + (window * w.channels + group * each) * w.taps() + tap * each + i % each);
            FOR_EACH_LANE(lane) sum[lane] += part[lane];
        }
        store(images + i, sum);
    }
}
