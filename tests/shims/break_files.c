// Preloaded into trainer: while the file `broken` holds PART ACT, each write or positioned read of
// a file whose path has PART goes wrong. The folder `fired-0` then appears. A positioned write is
// struck only by `kill-rank-once`.
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "path_has.h"

static int fails(int file, int is_positioned_write) {
    char part[256], act[16];
    FILE *rule = fopen("broken", "re");
    if (!rule) return 0;
    int is_struck = fscanf(rule, "%255s %15s", part, act) == 2 && path_has(file, part);
    fclose(rule);
    if (!is_struck || is_positioned_write != !strcmp(act, "kill-rank-once")) return 0;

    mkdir("fired-0", 0700);
    if ((is_positioned_write || !strcmp(act, "kill-once")) && !unlink("broken")) raise(SIGKILL);
    if (!strcmp(act, "abort") && !setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0})) abort();
    if (!strcmp(act, "slow")) usleep(700000);
    while (!strcmp(act, "hold") && !access("broken", F_OK)) usleep(5000);
    errno = ENOSPC;
    return !strcmp(act, "full");
}

ssize_t write(int file, const void *buffer, size_t count) {
    return fails(file, 0) ? -1 : syscall(SYS_write, file, buffer, count);
}

ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
    return fails(file, 0) ? -1 : syscall(SYS_pread64, file, buffer, count, offset);
}

// Of a rank's threads but the first, only the one that copies its state writes in this way.
ssize_t pwrite64(int file, const void *buffer, size_t count, off64_t offset) {
    const ssize_t written = syscall(SYS_pwrite64, file, buffer, count, offset);
    if (gettid() != getpid()) fails(file, 1);
    return written;
}
