// A graph needs the host's shape rules, so `trainer plugin check` is what tests `build`.

#include <assert.h>
#include <stdio.h>

#include "sizes.h"

static void each_layer_has_weights_and_biases(void) {
    assert(count_parameters(16, 32, 4) == 16 * 32 + 32 + 32 * 4 + 4);
}

static void a_wide_layer_does_not_overflow(void) {
    assert(linear_parameters(1 << 20, 1 << 20) == (1ull << 40) + (1 << 20));
}

int main(void) {
    each_layer_has_weights_and_biases();
    a_wide_layer_does_not_overflow();
    puts("ok");
}
