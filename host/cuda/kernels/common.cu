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

// Likewise for a block, once in a kernel.
template <class T, class Join> INLINE T across_block(T value, Join join) {
    __shared__ T of_warps[BLOCK / WARP];
    value = across_warp(value, join);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < BLOCK / WARP; warp++) value = join(value, of_warps[warp]);
    return value;
}
