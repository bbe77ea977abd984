// Preloaded into trainer: once the file `panic` holds a thread's name, one such thread finds that the
// clock fails, at which Rust panics. The folder `fired-0` then appears.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    char own[16] = {0}, wanted[16] = {0};
    FILE *rule = fopen("panic", "re");
    if (rule) {
        int is_named = fgets(wanted, sizeof wanted, rule) && !prctl(PR_GET_NAME, own) && !strcmp(own, wanted);
        fclose(rule);
        if (is_named && !mkdir("fired-0", 0700)) return errno = EINVAL, -1;
    }
    return syscall(SYS_clock_gettime, clock, time);
}
