/* Stands in for a processor whose results differ in the last bit: this one rounds upward. */
#if defined(__x86_64__)
#include <xmmintrin.h>
__attribute__((constructor)) static void round_upward(void) { _MM_SET_ROUNDING_MODE(_MM_ROUND_UP); }
#else
__attribute__((constructor)) static void round_upward(void) {
    __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1u << 22);
}
#endif
