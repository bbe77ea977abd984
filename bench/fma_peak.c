// Prints the GFLOP/s that one core reaches on float32 multiply-adds that wait for nothing.
#include <stdio.h>
#include <time.h>

// There are enough chains to hide the latency, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
enum { TURNS = 100 * 1000 * 1000 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

// Volatile, so that the compiler neither knows the input nor drops the result.
static volatile float tiny = 1e-12f;
static volatile vector kept;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    vector growth = (vector){0} + tiny, chains[CHAINS];
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = growth + (float)(chain + 1);
    double start = now();
    for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 32
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] += chains[chain] * growth;
    }
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) kept = chains[chain];
    printf("%f\n", 2e-9 * LANES * CHAINS * TURNS / (now() - start));
}
