// Preloaded into trainer, it makes a file's positioned reads behave as on a sick network file system:
//   *.stalls    none returns
//   *.hiccups   the first, in whichever process, never returns, and leaves NAME.fired
//   *.crawls    each gives one byte, after 50 ms
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_first_read(const char *path) {
    char marker[4200];
    snprintf(marker, sizeof marker, "%s.fired", path);
    return mkdir(marker, 0700) == 0;
}

ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0) {
        if (strstr(path, ".stalls") || (strstr(path, ".hiccups") && is_first_read(path))) {
            for (;;) pause();
        }
        if (strstr(path, ".crawls") && count > 0) {
            usleep(50000);
            count = 1;
        }
    }
    return syscall(SYS_pread64, file, buffer, count, offset);
}
