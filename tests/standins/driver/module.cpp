// Loads what the stand-in NVRTC compiled, and launches its kernels.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "cubin.h"
#include "driver.h"
#include "grid.h"

using namespace standin;

struct CUmod_st {
    CUcontext context = nullptr;
    // Stays open: the loader knows the library by this number, and ASan reads symbols from it.
    int file = -1;
    void* library = nullptr;
    std::map<std::string, CUfunction> functions;
};

struct CUfunc_st {
    CUcontext context = nullptr;
    std::string name;
    Kernel kernel = {};
    bool is_unloaded = false;
};

namespace {

constexpr size_t MAX_ARGUMENT_BYTES = 4096;

using Arguments = std::vector<std::vector<char>>;

bool is_within(Dim size, Dim limit) {
    return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

// A pointer may be null, or just past an allocation, as long as it is not followed.
bool is_reachable(int device, const char* pointer) {
    return !pointer || is_on_device(device, {pointer, 1}) ||
           is_on_device(device, {pointer - 1, 1}) || is_pinned({pointer, 1});
}

void run(const CUfunc_st& function, Dim grid, Dim block, const Arguments& arguments) {
    const auto fail = [&](CUresult error, const char* why) {
        lose(function.context, error, function.name.c_str(), why);
    };
    if (function.is_unloaded) return fail(CUDA_ERROR_ILLEGAL_ADDRESS, "its module was unloaded");
    std::vector<void*> addresses;
    for (const std::vector<char>& bytes : arguments) {
        void* address = const_cast<char*>(bytes.data());
        if (function.kernel.parameters[addresses.size()].is_pointer &&
            !is_reachable(function.context->ordinal, *static_cast<char**>(address))) {
            return fail(CUDA_ERROR_ILLEGAL_ADDRESS, "an argument points outside device memory");
        }
        addresses.push_back(address);
    }
    const char* error = run_grid(function.kernel, grid, block, addresses.data());
    if (error) return fail(CUDA_ERROR_LAUNCH_FAILED, error);
    if (is_planted_wrong(function.name.c_str(), SIZE_MAX)) {
        // An output comes first, or in a generated kernel last.
        const bool is_first = function.kernel.parameters[0].is_pointer;
        **static_cast<float**>(is_first ? addresses.front() : addresses.back()) += 1;
    }
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
    ENTER();
    Cubin header;
    memcpy(&header.magic, image, sizeof header.magic);
    REQUIRE(header.magic == Cubin::MAGIC, CUDA_ERROR_INVALID_IMAGE,
            "the image is not from this build of the stand-in NVRTC");
    memcpy(&header, image, sizeof header);
    REQUIRE(header.architecture == COMPUTE_MAJOR * 10 + COMPUTE_MINOR, CUDA_ERROR_NO_BINARY_FOR_GPU,
            "the image is for another architecture");
    const std::string_view object(static_cast<const char*>(image) + sizeof header, header.size);
    REQUIRE(checksum(object) == header.checksum, CUDA_ERROR_INVALID_IMAGE, "the image is damaged");

    const auto module = std::make_shared<CUmod_st>();
    module->context = current_context();
    module->file = memfd_create("standin-module", MFD_CLOEXEC);
    REQUIRE(module->file >= 0, CUDA_ERROR_OPERATING_SYSTEM, strerror(errno));
    const bool is_written =
        write(module->file, object.data(), object.size()) == ssize_t(object.size());
    const std::string path = "/proc/self/fd/" + std::to_string(module->file);
    if (is_written) module->library = dlopen(path.c_str(), RTLD_NOW);
    if (!module->library) close(module->file);
    REQUIRE(module->library, CUDA_ERROR_INVALID_IMAGE, is_written ? dlerror() : "out of memory");
    *loaded = make_live(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    TRY(synchronize(__func__));
    ENTER();
    REQUIRE(is_ours(module), CUDA_ERROR_INVALID_HANDLE, "no such module in this context");
    for (const auto& [name, function] : module->functions) {
        function->is_unloaded = true;
        live<CUfunc_st>().erase(function);
    }
    dlclose(module->library);
    close(module->file);
    live<CUmod_st>().erase(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
    ENTER();
    REQUIRE(is_ours(module), CUDA_ERROR_INVALID_HANDLE, "no such module in this context");
    if (!module->functions.count(name)) {
        void* describe = dlsym(module->library, ("standin_describe_" + std::string(name)).c_str());
        if (!describe) return CUDA_ERROR_NOT_FOUND;
        const auto function = std::make_shared<CUfunc_st>();
        function->context = module->context;
        function->name = name;
        reinterpret_cast<void (*)(Kernel*)>(describe)(&function->kernel);
        module->functions[name] = make_live(function);
    }
    *found = module->functions[name];
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                        CUstream stream, void** values, void** extra) {
    ENTER();
    const Dim grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    REQUIRE(is_ours(function), CUDA_ERROR_INVALID_HANDLE, "no such function in this context");
    REQUIRE(is_within(grid, {0x7fffffff, 65535, 65535}), CUDA_ERROR_INVALID_VALUE,
            "the grid is empty or too large");
    REQUIRE(is_within(block, {MAX_THREADS, MAX_THREADS, 64}) &&
                block_x * block_y * block_z <= MAX_THREADS,
            CUDA_ERROR_INVALID_VALUE, "the block is empty or too large");
    REQUIRE(shared_size == 0 && !extra, CUDA_ERROR_NOT_SUPPORTED,
            "dynamic shared memory and packed arguments are not played");

    Arguments arguments;
    size_t total = 0;
    for (unsigned nth = 0; nth < function->kernel.parameter_count; nth++) {
        REQUIRE(values && values[nth], CUDA_ERROR_INVALID_VALUE, "an argument is missing");
        const char* value = static_cast<const char*>(values[nth]);
        total +=
            arguments.emplace_back(value, value + function->kernel.parameters[nth].size).size();
    }
    REQUIRE(total <= MAX_ARGUMENT_BYTES, CUDA_ERROR_INVALID_VALUE, "the arguments are too large");
    count(Counter::kernel_launches);
    const char* hanging = getenv("STANDIN_HANGS");
    while (hanging && function->name == hanging) pause();
    const auto shared = live<CUfunc_st>()[function];
    return enqueue(__func__, stream, {},
                   [=, arguments = std::move(arguments)] { run(*shared, grid, block, arguments); });
}
