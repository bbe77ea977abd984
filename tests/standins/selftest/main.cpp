// Shows that the stand-ins' checks can fire. Each case runs in a process of its own.
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "support.h"

namespace {

void inject(const char* fault) { std::ofstream(folder + "/" + fault); }

size_t traced(const std::string& wanted) {
    std::ifstream file(folder + "/" + std::to_string(getpid()));
    std::string name;
    size_t count = 0;
    while (file >> name >> count && name != wanted) continue;
    return count;
}

// Launches one block of a kernel whose parameters are `float* x`, and whose thread is `t`.
void launch(const std::string& body, float* x) {
    const std::string source =
        "#define KERNEL extern \"C\" __global__ void __launch_bounds__(256)\n"
        "KERNEL kernel(float* __restrict__ x) { const int t = threadIdx.x;" +
        body + "}";
    const char* option = "--gpu-architecture=sm_90";
    nvrtcProgram program;
    size_t size;
    OK(nvrtcCreateProgram(&program, source.c_str(), "test.cu", 0, nullptr, nullptr));
    OK(nvrtcCompileProgram(program, 1, &option));
    OK(nvrtcGetCUBINSize(program, &size));
    std::string cubin(size, 0);
    OK(nvrtcGetCUBIN(program, cubin.data()));
    CUmodule module;
    CUfunction function;
    void* arguments[] = {&x};
    OK(cuModuleLoadData(&module, cubin.data()));
    OK(cuModuleGetFunction(&function, module, "kernel"));
    CHECK(cuLaunchKernel(function, 0, 1, 1, 256, 1, 1, 0, stream, arguments, nullptr));
    OK(cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, stream, arguments, nullptr));
}

void a_missing_wait_gives_a_wrong_answer() {
    open_device();
    const CUstream copies = new_stream();
    const float* x = upload({7}, copies);
    CHECK(std::isnan(download(x, 1)[0]));
    OK(cuStreamWaitEvent(stream, record(copies), 0));
    CHECK(download(x, 1) == Floats{7});
}

void a_write_may_overtake_a_read() {
    open_device();
    const CUstream copies = new_stream();
    int overtaken = 0;
    for (int round = 0; round < 20; round++) {
        float *x = upload({7}), *y = allocate(1);
        OK(finish());
        OK(cuMemcpyDtoDAsync(CUdeviceptr(y), CUdeviceptr(x), 4, stream));
        OK(cuMemsetD8Async(CUdeviceptr(x), 0, 4, copies));
        OK(cuStreamWaitEvent(stream, record(copies), 0));
        overtaken += download(y, 1) == Floats{0};
    }
    CHECK(overtaken > 0);
}

void pinned_memory_is_read_late() {
    open_device();
    float *staged = pin({1}), *x = allocate(1);
    OK(cuMemcpyHtoDAsync(CUdeviceptr(x), staged, 4, stream));
    *staged = 2;
    CHECK(download(x, 1) == Floats{2});
}

void copies_are_checked() {
    CUdeviceptr x;
    CHECK(cuMemAlloc(&x, 8) == CUDA_ERROR_INVALID_CONTEXT);
    open_device();
    OK(cuMemAlloc(&x, 8));
    CHECK(cuMemcpyHtoDAsync(x + 4, pin({1, 2}), 8, stream) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemcpyHtoDAsync(x, &ONE, 4, stream) == CUDA_ERROR_INVALID_VALUE);
}

void a_missing_barrier_gives_a_wrong_answer() {
    open_device();
    float* x = allocate(256);
    const std::string write = "__shared__ float s[1]; if (t == 0) s[0] = 3;", read = "x[t] = s[0];";
    launch(write + "__syncthreads();" + read, x);
    CHECK(download(x, 256) == Floats(256, 3));
    launch(write + read, x);
    CHECK(download(x, 256) != Floats(256, 3));
}

void a_partial_barrier_is_a_sticky_error() {
    open_device();
    launch("if (t < 100) __syncthreads(); x[t] = 0;", allocate(256));
    CHECK(finish() == CUDA_ERROR_LAUNCH_FAILED);
    CHECK(cuStreamCreate(&stream, 0) == CUDA_ERROR_LAUNCH_FAILED);
}

void warps_shuffle() {
    open_device();
    float* x = allocate(256);
    launch(
        "double sum = t; for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);"
        "x[t] = sum + __shfl_down_sync(~0u, t, 1);",
        x);
    const Floats sums = download(x, 256);
    for (int t = 0; t < 256; t++) CHECK(sums[t] == t / 32 * 1024 + 496 + t + (t % 32 < 31));
}

#ifdef __SANITIZE_ADDRESS__
void a_kernel_out_of_bounds_is_reported() {
    for (const char* body :
         {"x[t + 1] = 0;", "__shared__ float s[255]; s[t] = 0; *x = s[t / 2];"}) {
        CHECK(0 != status_of(spawn([=] {
                  open_device();
                  launch(body, allocate(256));
                  finish();
              })));
    }
}
#endif

void graphs_replay_and_captures_spoil() {
    open_device();
    float* x = upload({0});
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    launch("if (t == 0) *x += 1;", x);
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    for (int replay = 0; replay < 3; replay++) OK(cuGraphLaunch(executable, stream));
    CHECK(download(x, 1) == Floats{3} && traced("graph_launches") == 3);

    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    CHECK(cuMemFree(CUdeviceptr(x)) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CHECK(cuStreamEndCapture(stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    OK(cuMemFree(CUdeviceptr(x)));
    OK(cuGraphLaunch(executable, stream));
    CHECK(finish() == CUDA_ERROR_ILLEGAL_ADDRESS);
}

void faults_fire_once() {
    open_device();
    CUdeviceptr x;
    inject("oom.0");
    CHECK(cuMemAlloc(&x, 4) == CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemAlloc(&x, 4));
    inject("hang.0");
    CHECK(finish(20) == CUDA_ERROR_NOT_READY);
    inject("sticky.0");
    CHECK(finish() == CUDA_ERROR_ILLEGAL_ADDRESS);
    CHECK(std::filesystem::exists(folder + "/sticky.0.fired"));
}

ncclResult_t state_of(ncclComm_t communicator) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(communicator, &state));
    return state;
}

ncclResult_t settle(ncclComm_t communicator, ncclResult_t result) {
    CHECK(result == ncclInProgress && state_of(communicator) == ncclInProgress);
    while (state_of(communicator) == ncclInProgress) usleep(200);
    return state_of(communicator);
}

// Runs `body` in a process for each rank, once its communicator reports `expected`.
void on_ranks(std::vector<int> devices, void (*body)(ncclComm_t, int rank),
              ncclResult_t expected = ncclSuccess) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    std::vector<pid_t> ranks;
    for (const int device : devices) {
        ranks.push_back(spawn([&] {
            open_device(device);
            ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
            config.blocking = 0;
            ncclComm_t communicator;
            const ncclResult_t begun =
                ncclCommInitRankConfig(&communicator, devices.size(), id, ranks.size(), &config);
            CHECK(settle(communicator, begun) == expected);
            body(communicator, ranks.size());
        }));
    }
    for (const pid_t rank : ranks) OK(status_of(rank));
}

ncclResult_t sum(ncclComm_t communicator, float* x, size_t count) {
    return ncclAllReduce(x, x, count, ncclFloat, ncclSum, communicator, stream);
}

void ranks_exchange() {
    on_ranks({0, 1, 2}, [](ncclComm_t world, int rank) {
        const size_t many = 1 << 19;
        float *x = upload(Floats(many, rank)), *y = allocate(many);
        OK(ncclGroupStart());
        OK(ncclSend(x, many, ncclFloat, (rank + 1) % 3, world, stream));
        OK(ncclRecv(y, many, ncclFloat, (rank + 2) % 3, world, stream));
        OK(settle(world, ncclGroupEnd()));
        OK(settle(world, ncclAllGather(x + rank, x, 1, ncclFloat, world, stream)));
        CHECK(download(y, many) == Floats(many, (rank + 2) % 3));
        CHECK(download(x, 3) == Floats({0, 1, 2}));

        float* z = upload(Floats(3, Floats{1e9, -1e9, 1}[rank]));
        OK(settle(world, sum(world, z, 3)));
        CHECK(download(z, 3) == Floats({0, 0, 1}));
    });
}

void a_dead_peer_raises_no_error() {
    on_ranks({0, 1}, [](ncclComm_t world, int rank) {
        if (rank == 1) return;
        float* x = upload({1});
        OK(settle(world, sum(world, x, 1)));
        CHECK(finish(200) == CUDA_ERROR_NOT_READY && state_of(world) == ncclSuccess);
        OK(ncclCommAbort(world));
        CHECK(download(x, 1)[0] != 1);
    });
}

void mismatched_counts_are_an_error() {
    on_ranks({0, 1}, [](ncclComm_t world, int rank) {
        OK(settle(world, sum(world, allocate(2), rank + 1)));
        while (state_of(world) == ncclSuccess) CHECK(finish(5) == CUDA_ERROR_NOT_READY);
    });
}

void an_operation_in_progress_must_be_awaited() {
    on_ranks({0}, [](ncclComm_t world, int) {
        CHECK(sum(world, allocate(1), 1) == ncclInProgress);
        CHECK(sum(world, allocate(1), 1) == ncclInvalidArgument);
    });
}

void ranks_cannot_share_a_device() {
    on_ranks({1, 1}, [](ncclComm_t, int) {}, ncclInvalidUsage);
}

void a_mute_communicator_delivers_nothing() {
    inject("nccl-mute.1");
    on_ranks({0, 1}, [](ncclComm_t world, int) {
        const CUstream compute = new_stream();
        OK(cuStreamWaitEvent(stream, record(compute), 0));
        OK(settle(world, sum(world, upload({1}, compute), 1)));
        CHECK(finish(200) == CUDA_ERROR_NOT_READY && traced("overlaps") == 1);
    });
}

// What a case prints, which includes the refusals that it provokes, is shown only if it fails.
bool passes(const char* name, void (*body)()) {
    const std::string log = folder + "/log";
    const bool has_passed = 0 == status_of(spawn([&] {
                                CHECK(freopen(log.c_str(), "w", stderr));
                                setbuf(stderr, nullptr);
                                body();
                            }));
    printf("%s %s\n", has_passed ? "ok    " : "FAILED", name);
    std::ifstream printed(log);
    for (std::string line; !has_passed && getline(printed, line);) puts(line.c_str());
    fflush(stdout);
    return has_passed;
}

}  // namespace

int main() {
    folder = std::filesystem::temp_directory_path() / "standins-XXXXXX";
    CHECK(mkdtemp(folder.data()));
    setenv("STANDIN_FAULTS", folder.c_str(), true);
    setenv("STANDIN_TRACE", folder.c_str(), true);
    int failures = 0;
#define RUN(body) failures += !passes(#body, body)
    RUN(a_missing_wait_gives_a_wrong_answer);
    RUN(a_write_may_overtake_a_read);
    RUN(pinned_memory_is_read_late);
    RUN(copies_are_checked);
    RUN(a_missing_barrier_gives_a_wrong_answer);
    RUN(a_partial_barrier_is_a_sticky_error);
    RUN(warps_shuffle);
#ifdef __SANITIZE_ADDRESS__
    RUN(a_kernel_out_of_bounds_is_reported);
#endif
    RUN(graphs_replay_and_captures_spoil);
    RUN(faults_fire_once);
    RUN(products_round_and_are_bounded);
    RUN(the_first_convolution_engine_is_unsteady);
    RUN(ranks_exchange);
    RUN(a_dead_peer_raises_no_error);
    RUN(mismatched_counts_are_an_error);
    RUN(an_operation_in_progress_must_be_awaited);
    RUN(ranks_cannot_share_a_device);
    RUN(a_mute_communicator_delivers_nothing);
    std::filesystem::remove_all(folder);
    return failures > 0;
}
