#pragma once

#include <cstddef>

namespace standin {

// A function with a stack of its own. A switch makes no system call.
class Fiber {
public:
    // `body` must never return.
    explicit Fiber(void (*body)());
    Fiber(const Fiber&) = delete;
    ~Fiber();

    // Runs the fiber until it yields.
    void resume();
    void yield();

private:
    struct Stack {
        const void* bottom = nullptr;
        size_t size = 0;
        void* pointer = nullptr;
    };

    static void start(Fiber* fiber);

    void (*body)();
    Stack own, caller;
};

}  // namespace standin
