// NVRTC: compiles a source for the processor, with `c++` and emulate.h.
#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "cubin.h"
#include "standin.h"

using namespace standin;

// The headers travel inside the library, which therefore works from anywhere.
extern "C" __attribute__((visibility("hidden"))) const char PRELUDE[];
asm(R"(
    .pushsection .rodata
PRELUDE:
    .incbin "kernel.h"
    .incbin "emulate.h"
    .byte 0
    .popsection
)");

struct _nvrtcProgram {
    std::string source, name, log, cubin;
};

namespace {

// A file in memory, so that a process that is killed leaves none behind.
struct Scratch {
    const int file = memfd_create("standin-nvrtc", MFD_CLOEXEC);

    ~Scratch() { close(file); }

    std::string read() const {
        std::string bytes(std::max<off_t>(lseek(file, 0, SEEK_END), 0), '\0');
        bytes.resize(std::max<ssize_t>(pread(file, bytes.data(), bytes.size(), 0), 0));
        return bytes;
    }
};

// Returns what the compiler makes of `source`, or nothing if it fails.
std::string compile(const std::string& source, const std::string& flags, std::string& log) {
    const Scratch input, output, errors;
    if (pwrite(input.file, source.data(), source.size(), 0) != ssize_t(source.size())) {
        log += strerror(errno);
        return "";
    }
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, input.file, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, output.file, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, errors.file, STDERR_FILENO);

    // Only PATH is passed on, so that a preloaded sanitizer does not enter the compiler.
    std::string path = std::string("PATH=") + (getenv("PATH") ? getenv("PATH") : "/usr/bin:/bin");
    std::string shell = "/bin/sh", option = "-c";
    std::string command =
        "exec c++ -std=c++17 -nostdinc -pipe -o /proc/self/fd/1 -x c++ - " + flags;
    char* const arguments[] = {shell.data(), option.data(), command.data(), nullptr};
    char* const environment[] = {path.data(), nullptr};
    pid_t child;
    int status = -1;
    if (const int error =
            posix_spawn(&child, arguments[0], &files, nullptr, arguments, environment)) {
        log += strerror(error);
    } else {
        while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    }
    posix_spawn_file_actions_destroy(&files);
    log += errors.read();
    return status == 0 ? output.read() : "";
}

// Exports each `extern "C"` kernel of a preprocessed source. The others have no plain name.
std::string exports(const std::string& text) {
    std::string lines;
    for (size_t at = 0; (at = text.find("__global__", at)) != text.npos; at++) {
        const size_t declaration = text.find_last_of(";}", at) + 1;
        const size_t parameters = text.find('(', at);
        const bool is_definition = text.find('{', at) < text.find(';', at);
        if (text.find("\"C\"", declaration) > at || !is_definition) continue;
        const size_t end = text.find_last_not_of(" \t\n", parameters - 1) + 1;
        const size_t start = text.find_last_of(" \t\n", end - 1) + 1;
        lines += "\nSTANDIN_EXPORT(" + text.substr(start, end - start) + ")";
    }
    return lines;
}

std::string shared_object(_nvrtcProgram& program) {
    const std::string source = PRELUDE + ("#line 1 \"" + program.name + "\"\n") + program.source;
    const std::string expanded = compile(source, "-E -P -D__global__=__global__", program.log);
    if (expanded.empty()) return "";
    std::string flags =
        "-O1 -shared -fPIC -fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-math-errno "
        "-ffp-contract=off -fno-threadsafe-statics -Werror=return-type -nostdlib -lm";
    if (IS_SANITIZED) flags += " -g1 -fsanitize=address --param=asan-use-after-return=0";
    return compile(source + exports(expanded), flags, program.log);
}

bool is_harmless(std::string_view option) {
    for (const char* known : {"--std=c++17", "--fmad=false", "--fmad=true", "--ftz=false",
                              "--prec-div=true", "--prec-sqrt=true", "--generate-line-info",
                              "--no-cache"}) {
        if (option == known) return true;
    }
    return false;
}

}  // namespace

// Callers key their caches by the version, so the minor one tells builds and headers apart.
nvrtcResult nvrtcVersion(int* major, int* minor) {
    *major = CUDA_VERSION / 1000;
    *minor = 100 + checksum(PRELUDE) % 400 * 2 + IS_SANITIZED;
    return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
    switch (result) {
        case NVRTC_ERROR_COMPILATION: return "NVRTC_ERROR_COMPILATION";
        case NVRTC_ERROR_BUILTIN_OPERATION_FAILURE: return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE";
        default: return "another result";
    }
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int header_count, const char* const*, const char* const*) {
    REQUIRE(source && header_count == 0, NVRTC_ERROR_INVALID_INPUT,
            "give one source and no headers");
    *program = new _nvrtcProgram{source, name ? name : "default_program", "", ""};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count,
                                const char* const* options) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    program->log.clear();
    program->cubin.clear();
    unsigned architecture = 0;
    for (int nth = 0; nth < option_count; nth++) {
        if (sscanf(options[nth], "--gpu-architecture=sm_%u", &architecture) == 1) continue;
        if (is_harmless(options[nth])) continue;
        program->log = std::string("the stand-in does not play the option ") + options[nth];
        return NVRTC_ERROR_INVALID_OPTION;
    }
    REQUIRE(architecture, NVRTC_ERROR_INVALID_OPTION, "a cubin needs --gpu-architecture=sm_XX");

    if (!dlopen("libnvrtc-builtins.so.13.0", RTLD_NOW)) {
        program->log = "failed to open libnvrtc-builtins.so.13.0";
        return NVRTC_ERROR_BUILTIN_OPERATION_FAILURE;
    }
    count(Counter::compilations);
    const std::string object = shared_object(*program);
    if (object.empty()) return NVRTC_ERROR_COMPILATION;
    const Cubin header = {Cubin::MAGIC, architecture, object.size(), checksum(object)};
    program->cubin = std::string(reinterpret_cast<const char*>(&header), sizeof header) + object;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    *size = program->log.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    memcpy(log, program->log.c_str(), program->log.size() + 1);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    *size = program->cubin.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
    if (!program) return NVRTC_ERROR_INVALID_PROGRAM;
    program->cubin.copy(cubin, program->cubin.size());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    if (!program || !*program) return NVRTC_ERROR_INVALID_PROGRAM;
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}
