// Preloaded into trainer: now and then, wherever it is, a loader thread gets no CPU for 300 ms, as on
// a busy machine. After the last time the folder `fired-0` appears, and later processes are spared.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static __thread timer_t timer;
static __thread int pauses_left = 8;

static void run_for_a_moment(void) {
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 100000}, NULL);
}

static void starve(int signal) {
    (void)signal;
    usleep(300000);
    if (--pauses_left) run_for_a_moment();
    else mkdir("fired-0", 0700);
}

int pthread_setname_np(pthread_t thread, const char *name) {
    (void)thread;
    if (!strncmp(name, "loader", 6) && access("fired-0", F_OK)) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGPROF};
        event._sigev_un._tid = gettid();
        sigaction(SIGPROF, &(struct sigaction){.sa_handler = starve, .sa_flags = SA_RESTART}, NULL);
        if (!timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer)) run_for_a_moment();
    }
    return prctl(PR_SET_NAME, name);
}
