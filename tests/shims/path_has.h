#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int path_has(int file, const char *part) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, part);
}
