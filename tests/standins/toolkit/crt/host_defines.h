// The annotations on NVIDIA's types and declarations, as a host compiler sees them.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
