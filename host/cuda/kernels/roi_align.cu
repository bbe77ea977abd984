// RoIAlign, on channels-last images. A pixel's weight in a bin is the product of its row's and its
// column's, so the gradient is gathered, and nothing is scattered.

struct Regions {
    u32 batch, channels, image[2], boxes, size[2];
    float scale;
    u32 sampling_ratio, aligned;
};

// With a point for each pixel, points are over half a pixel apart, so no more weigh on one pixel.
#define NEARBY_POINTS 8u

// Rounds down into [0, most]. NaN gives 0.
INLINE u32 bounded(float x, u32 most) { return x > 0.0f ? (u32)fminf(x, (float)most) : 0; }

// A box's bins along one axis of its image: down, or across.
struct Bins {
    float start, width;
    u32 points, pixels;
    bool is_adaptive;

    __device__ Bins(const Regions& regions, const float* box, u32 axis) {
        const float offset = regions.aligned ? 0.5f : 0.0f;
        start = box[1 - axis] * regions.scale - offset;
        const float length = box[3 - axis] * regions.scale - offset - start;
        width = (regions.aligned ? length : fmaxf(length, 1.0f)) / regions.size[axis];
        is_adaptive = regions.sampling_ratio == 0;
        points = is_adaptive ? bounded(ceilf(width), 1 << 24) : regions.sampling_ratio;
        pixels = regions.image[axis];
    }

    __device__ float edge(u32 bin) const { return start + bin * width; }

    // The first and the last pixel that may have a weight between two bins' edges.
    __device__ u32 first(u32 from, u32 to) const { return bounded(fminf(edge(from), edge(to)), pixels - 1); }
    __device__ u32 last(u32 from, u32 to) const { return bounded(fmaxf(edge(from), edge(to)) + 1.0f, pixels - 1); }

    __device__ bool reaches(u32 pixel, u32 bins) const { return first(0, bins) <= pixel && pixel <= last(0, bins); }

    __device__ float weight(u32 bin, u32 pixel) const {
        const u32 from = is_adaptive ? bounded((pixel - 1.0f - edge(bin)) * points / width - 1.0f, points) : 0;
        const u32 to = is_adaptive ? min(points, from + NEARBY_POINTS) : points;
        float sum = 0.0f;
        for (u32 point = from; point < to; point++) {
            const float at = edge(bin) + (point + 0.5f) * width / points;
            if (at >= -1.0f && at <= pixels) {
                sum += fmaxf(1.0f - fabsf(fminf(fmaxf(at, 0.0f), pixels - 1.0f) - pixel), 0.0f);
            }
        }
        return sum / max(points, 1u);
    }
};

INLINE void add_scaled(Floats& sums, float weight, const ELEMENT* from) {
    if (weight == 0.0f) return;
    const Floats terms = load(from);
    FOR_EACH_LANE(lane) sums[lane] += weight * terms[lane];
}

KERNEL roi_align(ELEMENT* to, const ELEMENT* images, const float* boxes, const u8* mask, Regions regions) {
    const u32 channels = regions.channels, rows = regions.size[0], columns = regions.size[1];
    FOR_EACH(i, regions.batch * regions.boxes * rows * columns * (channels / LANES)) {
        const u32 bin = i * LANES / channels, row = bin / columns % rows, column = bin % columns;
        const u32 nth = bin / columns / rows, top = nth / regions.boxes * regions.image[0];
        Floats sums = repeated(0.0f);
        if (mask[nth]) {
            const Bins down(regions, boxes + 4 * nth, 0), across(regions, boxes + 4 * nth, 1);
            const u32 left = across.first(column, column + 1), right = across.last(column, column + 1);
            for (u32 y = down.first(row, row + 1); y <= down.last(row, row + 1); y++) {
                const float of_row = down.weight(row, y);
                const ELEMENT* line = images + (top + y) * regions.image[1] * channels + i * LANES % channels;
                for (u32 x = left; of_row != 0.0f && x <= right; x++) {
                    add_scaled(sums, of_row * across.weight(column, x), line + x * channels);
                }
            }
        }
        store(to + i * LANES, sums);
    }
}

KERNEL roi_align_gradient(ELEMENT* to, const ELEMENT* gradient, const float* boxes, const u8* mask, Regions regions) {
    const u32 channels = regions.channels, rows = regions.size[0], columns = regions.size[1];
    const u32 height = regions.image[0], width = regions.image[1];
    FOR_EACH(i, regions.batch * height * width * (channels / LANES)) {
        const u32 pixel = i * LANES / channels, y = pixel / width % height, x = pixel % width;
        const u32 first = pixel / width / height * regions.boxes;
        Floats sums = repeated(0.0f);
        for (u32 nth = first; nth < first + regions.boxes; nth++) {
            if (!mask[nth]) continue;
            const Bins down(regions, boxes + 4 * nth, 0), across(regions, boxes + 4 * nth, 1);
            if (!down.reaches(y, rows) || !across.reaches(x, columns)) continue;
            for (u32 row = 0; row < rows; row++) {
                const float of_row = down.weight(row, y);
                const ELEMENT* line = gradient + (nth * rows + row) * columns * channels + i * LANES % channels;
                for (u32 column = 0; of_row != 0.0f && column < columns; column++) {
                    add_scaled(sums, of_row * across.weight(column, x), line + column * channels);
                }
            }
        }
        store(to + i * LANES, sums);
    }
}
