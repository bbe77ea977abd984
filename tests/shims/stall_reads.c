// Preloaded into trainer: a positioned read of any file named *.stalls never returns, as on a
// network file system that has gone away.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".stalls")) {
        for (;;) pause();
    }
    return syscall(SYS_pread64, file, buffer, count, offset);
}
