// Prepended to every source. It includes nothing, so NVRTC needs no toolkit.
//
// No kernel uses an atomic, and the order of every sum follows from shapes alone. A buffer has
// fewer than 2^31 elements, so an index into one is 32 bits wide.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define BLOCK 256
#define WARP 32
#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__
#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

// Runs the statement that follows for each `i` below `count`, spread over the grid.
#define FOR_EACH(i, count) \
    for (u32 i = blockIdx.x * BLOCK + threadIdx.x; i < (count); i += gridDim.x * BLOCK)

// NaN wins both.
INLINE float maximum(float a, float b) { return a > b || a != a ? a : b; }
INLINE float minimum(float a, float b) { return a < b || a != a ? a : b; }

INLINE bool is_finite(float x) { return fabsf(x) < INFINITE; }

struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

// Joins the values of a warp's threads, all of which must call it. Each gets the result.
template <class T, class Join> INLINE T across_warp(T value, Join join) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

// Likewise for a block.
template <class T, class Join> INLINE T across_block(T value, Join join) {
    __shared__ T of_warps[BLOCK / WARP];
    value = across_warp(value, join);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < BLOCK / WARP; warp++) value = join(value, of_warps[warp]);
    return value;
}

struct Larger {
    __device__ float operator()(float a, float b) const { return maximum(a, b); }
};

// It is only stored: all arithmetic is float32's.
struct bf16 {
    u16 bits;

    bf16() = default;
    // To the nearest, ties to even. NaN stays NaN.
    __device__ bf16(float x) {
        const u32 wide = __float_as_uint(x);
        bits = x != x ? 0x7fc0 : (u16)((wide + 0x7fff + (wide >> 16 & 1)) >> 16);
    }
    __device__ operator float() const { return __uint_as_float((u32)bits << 16); }
};

// Likewise. Frozen tensors may be stored in it.
struct f16 {
    u16 bits;

    f16() = default;
    __device__ f16(float x) {
        const float size = fabsf(x);
        const u32 rebased = __float_as_uint(size) - (112u << 23);
        const u32 normal = size < 65520.0f ? (rebased + 0xfff + (rebased >> 13 & 1)) >> 13 : 0x7c00;
        // Adding a half rounds to the last place of a subnormal.
        const u32 subnormal = __float_as_uint(size + 0.5f) - __float_as_uint(0.5f);
        const u32 rest = x != x ? 0x7e00 : size < 1.0f / 16384.0f ? subnormal : normal;
        bits = (u16)((__float_as_uint(x) >> 16 & 0x8000) | rest);
    }
    __device__ operator float() const {
        const u32 sign = (u32)(bits & 0x8000) << 16, rest = bits & 0x7fff;
        const u32 rebased = (rest << 13) + (rest < 0x7c00 ? 112u << 23 : 224u << 23);
        return __uint_as_float(sign | (rest < 0x400 ? __float_as_uint(rest / 16777216.0f) : rebased));
    }
};

// Neighbouring elements, which move 128 bits at a time.
template <class T, u32 N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T lanes[N];

    __device__ T& operator[](u32 lane) { return lanes[lane]; }
    __device__ const T& operator[](u32 lane) const { return lanes[lane]; }
};

typedef Pack<u64, 2> Bits128;

// The host defines how many `LANES` a thread takes at a time, and for kernels that take either width
// of float, which `ELEMENT` that is.
#define FOR_EACH_LANE(lane) _Pragma("unroll") for (u32 lane = 0; lane < LANES; lane++)
typedef Pack<float, LANES> Floats;

template <class To = float, class T>
INLINE Pack<To, LANES> load(const T* from) {
    const Pack<T, LANES> stored = *reinterpret_cast<const Pack<T, LANES>*>(from);
    Pack<To, LANES> values;
    FOR_EACH_LANE(lane) values[lane] = stored[lane];
    return values;
}

template <class T, class From>
INLINE void store(T* to, const Pack<From, LANES>& values) {
    Pack<T, LANES> stored;
    FOR_EACH_LANE(lane) stored[lane] = values[lane];
    *reinterpret_cast<Pack<T, LANES>*>(to) = stored;
}

INLINE Floats repeated(float value) {
    Floats values;
    FOR_EACH_LANE(lane) values[lane] = value;
    return values;
}

// The same numbers as `Key::bits`, `Key::normal` and the graph crate's `uniform`.
INLINE u64 mix(u64 x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
}
INLINE u64 random_bits(u64 key, u64 counter) {
    return mix(key ^ mix((counter + 1) * 0x9e3779b97f4a7c15ULL));
}
INLINE u64 key_at(u64 key, u64 number) {
    return mix(random_bits(key, number) + 0x9e3779b97f4a7c15ULL);
}
INLINE float unit(u64 bits24) { return (float)(int)bits24 / 16777216.0f; }
INLINE u32 mix32(u32 x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}
INLINE float op_uniform(u64 key, u32 i) { return unit(mix32(mix32(i ^ (u32)key) ^ (u32)(key >> 32)) >> 8); }
INLINE float op_normal(u64 key, u32 i) {
    const u64 bits = random_bits(key, i);
    const float radius = sqrtf(-2.0f * logf(1.0f - unit(bits >> 40)));
    return radius * cosf(6.28318530717958647692f * unit(bits & 0xffffff));
}

// An index that is out of range is left here for the host, with the length of its dimension. If
// several threads find one, the two numbers may be of different finds.
struct BadIndex {
    i64 index;
    u64 length;
};

INLINE bool is_bad(i64 index, u32 length, BadIndex* bad_index) {
    if (index >= 0 && index < length) return false;
    bad_index->index = index;
    bad_index->length = length;
    return true;
}
