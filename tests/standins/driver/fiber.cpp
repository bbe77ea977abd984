#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#ifndef __x86_64__
#error "the fiber switch is written for x86-64 only"
#endif

// Saves the callee-saved registers and the stack pointer, and restores those at `to`. A fiber that
// has yet to start receives `fiber` as its argument.
extern "C" void standin_switch(standin::Fiber* fiber, void** from, void* to);
asm(R"(
    .pushsection .text
    .type standin_switch, @function
standin_switch:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rsi)
    mov %rdx, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

#ifdef __SANITIZE_ADDRESS__
#define IF_SANITIZED(statement) statement
#else
#define IF_SANITIZED(statement)
#endif

namespace standin {

// Mostly untouched, but ASan needs the room to write a report.
constexpr size_t STACK_SIZE = 256 << 10;
constexpr size_t GUARD_SIZE = 4 << 10;
constexpr int SAVED_REGISTERS = 6;

Fiber::Fiber(void (*body)()) : body(body) {
    void* bottom =
        mmap(nullptr, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bottom == MAP_FAILED || mprotect(bottom, GUARD_SIZE, PROT_NONE) != 0) {
        perror("stand-in fiber");
        abort();
    }
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    static size_t created = 0;
    void** top =
        reinterpret_cast<void**>(static_cast<char*>(bottom) + STACK_SIZE - created++ % 64 * 320);
    *--top = nullptr;
    *--top = reinterpret_cast<void*>(start);
    own = {bottom, STACK_SIZE, top - SAVED_REGISTERS};
}

Fiber::~Fiber() {
    ASAN_UNPOISON_MEMORY_REGION(own.bottom, own.size);
    munmap(const_cast<void*>(own.bottom), own.size);
}

void Fiber::start(Fiber* fiber) {
    IF_SANITIZED(
        __sanitizer_finish_switch_fiber(nullptr, &fiber->caller.bottom, &fiber->caller.size));
    fiber->body();
}

void Fiber::resume() {
    IF_SANITIZED(void* frames; __sanitizer_start_switch_fiber(&frames, own.bottom, own.size));
    standin_switch(this, &caller.pointer, own.pointer);
    IF_SANITIZED(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Fiber::yield() {
    IF_SANITIZED(void* frames; __sanitizer_start_switch_fiber(&frames, caller.bottom, caller.size));
    standin_switch(this, &own.pointer, caller.pointer);
    IF_SANITIZED(__sanitizer_finish_switch_fiber(frames, &caller.bottom, &caller.size));
}

}  // namespace standin
