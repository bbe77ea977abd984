// Plays blocks, barriers and shuffles.
//
// A fiber runs a block's threads in a plain loop. Only when one of them must wait does it keep that
// fiber, and another takes up the loop.
#include "grid.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "fiber.h"

using namespace standin;

namespace {

struct Warp {
    unsigned long long offered[WARP_SIZE], settled[WARP_SIZE];
    Fiber* waiting[WARP_SIZE];
    unsigned arrived;
};

struct Scheduler {
    const Kernel* kernel;
    void* const* arguments;
    const char* error;
    std::vector<std::unique_ptr<Fiber>> fibers;
    std::vector<Fiber*> idle, ready, at_barrier;
    Fiber* running;
    int barrier_site;
    Warp warps[MAX_THREADS / WARP_SIZE];
};

Scheduler& scheduler = *new Scheduler();

Dim coordinates(size_t nth, Dim size) {
    return {unsigned(nth % size.x), unsigned(nth / size.x % size.y),
            unsigned(nth / size.x / size.y)};
}

void suspend_thread() {
    Place& place = *scheduler.kernel->place;
    const Dim thread = place.thread;
    scheduler.running->yield();
    place.thread = thread;
}

// The fiber is never resumed.
void fail(const char* why) {
    scheduler.error = why;
    suspend_thread();
}

void barrier(int site) {
    if (!scheduler.at_barrier.empty() && site != scheduler.barrier_site) {
        fail("the threads of a block wait at different barriers");
    }
    scheduler.barrier_site = site;
    scheduler.at_barrier.push_back(scheduler.running);
    suspend_thread();
}

unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source) {
    if (mask != 0xffffffff) fail("only shuffles with a full mask are played");
    const Dim at = scheduler.kernel->place->thread, size = scheduler.kernel->place->block_size;
    const unsigned thread = at.x + size.x * (at.y + size.y * at.z);
    Warp& warp = scheduler.warps[thread / WARP_SIZE];
    warp.offered[thread % WARP_SIZE] = bits;
    warp.waiting[warp.arrived++] = scheduler.running;
    if (warp.arrived == WARP_SIZE) {
        memcpy(warp.settled, warp.offered, sizeof warp.settled);
        scheduler.ready.insert(scheduler.ready.end(), warp.waiting, warp.waiting + WARP_SIZE);
        warp.arrived = 0;
    }
    suspend_thread();
    return warp.settled[source];
}

void work() {
    while (true) {
        scheduler.kernel->run(scheduler.arguments);
        scheduler.idle.push_back(scheduler.running);
        scheduler.running->yield();
    }
}

void resume_last(std::vector<Fiber*>& fibers) {
    scheduler.running = fibers.back();
    fibers.pop_back();
    scheduler.running->resume();
}

// Blind to ASan, whose red zones lie between the arrays.
__attribute__((no_sanitize("address"))) void spoil(volatile char* at, const char* end) {
    while (at < end) *at++ = -1;
}

// A warp runs as far as it can before the next one starts.
void run_block(const std::vector<Dim>& threads) {
    Place& place = *scheduler.kernel->place;
    place.next = threads.data();
    place.end = place.next + threads.size();
    spoil(scheduler.kernel->shared_start, scheduler.kernel->shared_end);
    while (!scheduler.error) {
        if (!scheduler.ready.empty()) {
            resume_last(scheduler.ready);
        } else if (place.next != place.end) {
            if (scheduler.idle.empty()) {
                scheduler.fibers.push_back(std::make_unique<Fiber>(work));
                scheduler.idle.push_back(scheduler.fibers.back().get());
            }
            resume_last(scheduler.idle);
        } else if (scheduler.at_barrier.size() == threads.size()) {
            scheduler.ready.swap(scheduler.at_barrier);
        } else if (scheduler.idle.size() == scheduler.fibers.size()) {
            return;
        } else {
            scheduler.error = "only some threads reach a barrier or a shuffle";
        }
    }
}

// Starts in the middle, so that some threads run before the first one and some after the last.
std::vector<Dim> thread_order(Dim block, bool is_reversed) {
    std::vector<Dim> threads;
    threads.reserve(block.x * block.y * block.z);
    for (unsigned z = 0; z < block.z; z++) {
        for (unsigned y = 0; y < block.y; y++) {
            for (unsigned x = 0; x < block.x; x++) threads.push_back({x, y, z});
        }
    }
    std::rotate(threads.begin(), threads.begin() + threads.size() / 2, threads.end());
    if (is_reversed) std::reverse(threads.begin(), threads.end());
    return threads;
}

}  // namespace

const char* standin::run_grid(const Kernel& kernel, Dim grid, Dim block, void* const* arguments) {
    static unsigned seed = 0;
    const bool is_reversed = rand_r(&seed) % 2;
    const std::vector<Dim> threads = thread_order(block, is_reversed);
    scheduler.kernel = &kernel;
    scheduler.arguments = arguments;
    *kernel.place = {{}, {}, block, grid, nullptr, nullptr, barrier, shuffle};

    const size_t blocks = size_t(grid.x) * grid.y * grid.z;
    for (size_t nth = 0; nth < blocks && !scheduler.error; nth++) {
        kernel.place->block = coordinates(is_reversed ? blocks - 1 - nth : nth, grid);
        run_block(threads);
    }
    const char* error = scheduler.error;
    if (error) scheduler = Scheduler();
    return error;
}
