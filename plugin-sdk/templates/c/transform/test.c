#include <assert.h>
#include <stdio.h>

#include "noise.h"

static float sum(uint64_t key, uint64_t counter) { return (float)(key + counter); }

static void each_value_gets_its_own_draw_scaled(void) {
    float values[] = {1, 2, 3};
    add_noise(values, 2, 0.5f, sum, 10);
    assert(values[0] == 6 && values[1] == 7.5f && values[2] == 3);
}

static void a_deviation_of_zero_changes_nothing(void) {
    float values[] = {1, -2};
    add_noise(values, 2, 0, sum, 10);
    assert(values[0] == 1 && values[1] == -2);
}

int main(void) {
    each_value_gets_its_own_draw_scaled();
    a_deviation_of_zero_changes_nothing();
    puts("ok");
}
