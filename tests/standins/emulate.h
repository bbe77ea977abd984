// Lets a host compiler build CUDA kernels. It includes no standard header, to compile quickly.
#ifndef STANDIN_KERNEL_H
#include "kernel.h"
#endif

#ifndef __global__
#define __global__ __attribute__((noinline))
#endif
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() standin::place.barrier(__COUNTER__)
#define threadIdx (static_cast<const standin::Dim&>(standin::place.thread))
#define blockIdx (static_cast<const standin::Dim&>(standin::place.block))
#define blockDim (static_cast<const standin::Dim&>(standin::place.block_size))
#define gridDim (static_cast<const standin::Dim&>(standin::place.grid_size))

// The module's .bss holds nothing but its shared memory, so the driver can spoil that between
// blocks. A section of its own would not do: GCC ignores those inside templates.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace standin {

static Place place __attribute__((section(".data")));

template <class To, class From> inline To bits_as(From from) {
    To to = 0;
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

inline unsigned lane() {
    const Dim at = place.thread, size = place.block_size;
    return (at.x + size.x * (at.y + size.y * at.z)) % WARP_SIZE;
}

template <class T> inline T shuffle(unsigned mask, T value, unsigned source) {
    const auto bits = bits_as<unsigned long long>(value);
    return bits_as<T>(place.shuffle(mask, bits, source < WARP_SIZE ? source : lane()));
}

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <unsigned... Nth> struct Indices {};
template <unsigned Count, unsigned... Nth> struct Below : Below<Count - 1, Count - 1, Nth...> {};
template <unsigned... Nth> struct Below<0, Nth...> : Indices<Nth...> {};

template <auto kernel, class... Types, unsigned... Nth>
static Kernel describe(void (*)(Types...), Indices<Nth...>) {
    static const Parameter parameters[] = {{sizeof(Types), is_pointer<Types>}..., {1, false}};
    const auto run = []([[maybe_unused]] void* const* arguments) {
        while (place.next != place.end) {
            place.thread = *place.next++;
            kernel(*static_cast<Types*>(arguments[Nth])...);
        }
    };
    return {run, parameters, sizeof...(Types), &place, __bss_start, _end};
}

template <class... Types> Below<sizeof...(Types)> indices_of(void (*)(Types...));

}  // namespace standin

// NVRTC appends one of these for each kernel that it finds.
#define STANDIN_EXPORT(name)                                                                     \
    extern "C" __attribute__((visibility("default"))) void standin_describe_##name(              \
        standin::Kernel* described) {                                                            \
        *described = standin::describe<::name>(::name, decltype(standin::indices_of(::name))()); \
    }

template <class T> inline T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
    return standin::shuffle(mask, value, standin::lane() + distance);
}

template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return standin::shuffle(mask, value, standin::lane() ^ flipped);
}

inline unsigned __float_as_uint(float x) { return standin::bits_as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return standin::bits_as<float>(x); }

#define STANDIN_UNARY(name)          \
    extern "C" float name##f(float); \
    extern "C" double name(double);  \
    inline float name(float x) { return name##f(x); }
#define STANDIN_BINARY(name)                \
    extern "C" float name##f(float, float); \
    extern "C" double name(double, double); \
    inline float name(float x, float y) { return name##f(x, y); }
#define STANDIN_CLASSIFY(T)                               \
    inline bool isnan(T x) { return __builtin_isnan(x); } \
    inline bool isfinite(T x) { return __builtin_isfinite(x); }
#define STANDIN_ORDER(T)                             \
    inline T min(T a, T b) { return a < b ? a : b; } \
    inline T max(T a, T b) { return a > b ? a : b; }

STANDIN_UNARY(ceil)
STANDIN_UNARY(cos)
STANDIN_UNARY(erf)
STANDIN_UNARY(exp)
STANDIN_UNARY(expm1)
STANDIN_UNARY(fabs)
STANDIN_UNARY(floor)
STANDIN_UNARY(log)
STANDIN_UNARY(log1p)
STANDIN_UNARY(rint)
STANDIN_UNARY(sin)
STANDIN_UNARY(sqrt)
STANDIN_UNARY(tanh)
STANDIN_UNARY(trunc)
STANDIN_BINARY(copysign)
STANDIN_BINARY(fmax)
STANDIN_BINARY(fmin)
STANDIN_BINARY(fmod)
STANDIN_BINARY(pow)
STANDIN_CLASSIFY(float)
STANDIN_CLASSIFY(double)
STANDIN_ORDER(int)
STANDIN_ORDER(unsigned)
STANDIN_ORDER(long long)
STANDIN_ORDER(unsigned long long)
