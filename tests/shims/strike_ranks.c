// Preloaded into trainer: strikes a rank at an exact point of its work.
//
// Each line of the file `strikes` is RANK NTH ACT. A rank's process takes the first line for it that
// has not fired, and acts just before its step thread sends its NTH message: 1 says that it is
// ready, 2 that it has joined, and each order that it carries out gives one or two more. 0 is before
// `main`, and -N is as it reaches the Nth barrier of a generation. The folder `fired-LINE` then
// appears.
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>

#include "path_has.h"

static char act[16], marker[32];
static int messages_left, is_cut_off, is_stuck;
static unsigned char *weights;
static int own_rank, barrier;
static volatile unsigned *barriers_reached;

static void strike(void) {
    mkdir(marker, 0700);
    if (!strcmp(act, "kill")) raise(SIGKILL);
    if (!strcmp(act, "abort")) abort();
    if (!strcmp(act, "freeze")) raise(SIGSTOP);
    if (!strcmp(act, "flip")) weights[2] ^= 0x40;
    if (!strcmp(act, "starve")) setrlimit(RLIMIT_DATA, &(struct rlimit){160 << 20, 160 << 20});
    is_cut_off = !strcmp(act, "cut-off");
    is_stuck = !strcmp(act, "stick");
}

__attribute__((constructor)) static void choose(int count, char **arguments) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    FILE *strikes = count == 3 && !strcmp(arguments[1], "rank") ? fopen("strikes", "r") : NULL;
    if (!strikes) return;
    for (int line = 0, rank, nth; fscanf(strikes, "%d %d %15s", &rank, &nth, act) == 3; line++) {
        snprintf(marker, sizeof marker, "fired-%d", line);
        if (rank != atoi(arguments[2]) || !access(marker, F_OK)) continue;
        own_rank = rank;
        if (nth < 0) barrier = -nth;
        else if (!(messages_left = nth)) strike();
        break;
    }
    fclose(strikes);
}

// NCCL has sockets too.
static int leads_to_supervisor(int socket) {
    struct stat its, input;
    return !fstat(socket, &its) && !fstat(STDIN_FILENO, &input) && its.st_ino == input.st_ino;
}

ssize_t send(int socket, const void *buffer, size_t count, int flags) {
    const int counts = messages_left && gettid() == getpid() && leads_to_supervisor(socket);
    if (counts && !--messages_left) strike();
    return syscall(SYS_sendto, socket, buffer, count, flags, NULL, 0);
}

// Stuck in `send`, the step thread would hold the socket, and silence the heartbeat too.
int clock_gettime(clockid_t clock, struct timespec *time) {
    while (is_stuck && gettid() == getpid()) pause();
    // Every wait at a barrier reads the clock.
    if (barriers_reached && gettid() == getpid() && *barriers_reached >= barrier) strike();
    return syscall(SYS_clock_gettime, clock, time);
}

// A rank reads its state straight into place, which shows where the first weight is.
ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
    if (!offset && path_has(file, "trainer-state")) weights = buffer;
    return syscall(SYS_pread64, file, buffer, count, offset);
}

void *mmap64(void *at, size_t length, int access, int flags, int file, off64_t offset) {
    if (is_cut_off && path_has(file, "trainer-gradients")) flags = MAP_PRIVATE;
    char *mapped = (char *)syscall(SYS_mmap, at, length, access, flags, file, offset);
    // Each rank's count has a cache line, after the first. This mapping of it is never removed.
    if (barrier && path_has(file, "trainer-gradients")) {
        char *lines = (char *)syscall(SYS_mmap, NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
        barriers_reached = (unsigned *)(lines + 64 * (1 + own_rank));
    }
    return mapped;
}
