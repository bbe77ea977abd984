// What the cases of the stand-ins' own test share.
#pragma once

#include <cuda.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <string>
#include <vector>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == 0)

using Floats = std::vector<float>;

constexpr float ONE = 1, ZERO = 0;
constexpr int SECONDS_A_CASE = 60;

inline std::string folder;
inline CUstream stream;

inline void check(bool holds, const char* what, int line) {
    if (holds) return;
    fprintf(stderr, "line %d: %s\n", line, what);
    _exit(1);
}

template <class Body> pid_t spawn(Body body) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(SECONDS_A_CASE);
    body();
    _exit(0);
}

inline int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

inline CUstream new_stream() {
    CUstream created;
    OK(cuStreamCreate(&created, CU_STREAM_NON_BLOCKING));
    return created;
}

inline void open_device(int device = 0) {
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    stream = new_stream();
}

inline CUevent record(CUstream on) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, on));
    return event;
}

inline CUresult finish(int polls = 50000) {
    const CUevent event = record(stream);
    CHECK(cuEventQuery(event) != CUDA_SUCCESS);
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY && polls--) usleep(200);
    return cuEventQuery(event);
}

inline float* allocate(size_t count) {
    CUdeviceptr address;
    OK(cuMemAlloc(&address, count * sizeof(float)));
    return reinterpret_cast<float*>(address);
}

inline float* pin(const Floats& values) {
    void* start;
    OK(cuMemHostAlloc(&start, values.size() * sizeof(float), 0));
    std::copy(values.begin(), values.end(), static_cast<float*>(start));
    return static_cast<float*>(start);
}

inline float* upload(const Floats& values, CUstream on = stream) {
    float* to = allocate(values.size());
    OK(cuMemcpyHtoDAsync(CUdeviceptr(to), pin(values), values.size() * sizeof(float), on));
    return to;
}

inline Floats download(const float* from, size_t count) {
    float* to = pin(Floats(count));
    OK(cuMemcpyDtoHAsync(to, CUdeviceptr(from), count * sizeof(float), stream));
    OK(finish());
    return {to, to + count};
}

// In libraries.cpp.
void products_round_and_are_bounded();
void the_first_convolution_engine_is_unsteady();
