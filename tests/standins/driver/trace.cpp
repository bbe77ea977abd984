// Counts calls in a file, at once, so that the counts outlive a process that is killed.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "standin.h"

namespace {

// In the order of `Counter`.
constexpr const char* NAMES[] = {
    "compilations",
    "kernel_launches",
    "graph_launches",
    "products",
    "tf32_products",
    "bf16_products",
    "epilogues",
    "attentions",
    "convolutions",
    "bf16_convolutions",
    "nondeterministic_convolutions",
    "communicators",
    "aborts",
    "sends",
    "all_gathers",
    "all_reduces",
    "overlaps",
};
constexpr size_t COUNTERS = std::size(NAMES);
static_assert(COUNTERS == size_t(standin::Counter::overlaps) + 1);

size_t counts[COUNTERS];

// Lines have one width, so that each can be rewritten alone.
void write_line(int file, size_t nth) {
    char line[64];
    const int width = snprintf(line, sizeof line, "%-30s %12zu\n", NAMES[nth], counts[nth]);
    if (pwrite(file, line, width, nth * width) != width) perror("stand-in trace");
}

int open_trace() {
    const char* folder = getenv("STANDIN_TRACE");
    if (!folder) return -1;
    const std::string path = std::string(folder) + "/" + std::to_string(getpid());
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (file < 0) perror("stand-in trace");
    for (size_t nth = 0; file >= 0 && nth < COUNTERS; nth++) write_line(file, nth);
    return file;
}

}  // namespace

void standin::count(Counter counter) {
    const auto held = lock();
    static const int file = open_trace();
    counts[size_t(counter)]++;
    if (file >= 0) write_line(file, size_t(counter));
}
