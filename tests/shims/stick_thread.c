// Preloaded into trainer: the thread that is named "rank 1" gets no further than taking that name.
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>
#include <unistd.h>

int pthread_setname_np(pthread_t thread, const char *name) {
    (void)thread;
    while (!strcmp(name, "rank 1")) pause();
    return 0;
}
