// cuBLASLt, as far as cuBLAS needs it: a file of its own, with a version of its own.
#include <cublasLt.h>
#include <unistd.h>

#include <cstdlib>

// It is the largest of the real libraries, and the slowest to load from a cold disk.
__attribute__((constructor)) static void load_slowly() {
    if (const char* seconds = getenv("STANDIN_LOAD_SECONDS")) sleep(atoi(seconds));
}

cublasStatus_t cublasLtGetProperty(libraryPropertyType type, int* value) {
    const int version[] = {CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, CUBLAS_VER_PATCH};
    if (unsigned(type) > PATCH_LEVEL) return CUBLAS_STATUS_INVALID_VALUE;
    *value = version[type];
    return CUBLAS_STATUS_SUCCESS;
}
