#include <assert.h>
#include <stdio.h>

#include "plateau.h"

static void the_scale_falls_unless_the_loss_is_a_new_best(void) {
    const double losses[] = {3, 2, 2, 2.5, 2.25, NAN, 1};
    const double scales[] = {1, 1, 0.5, 0.25, 0.125, 0.0625, 0.0625};
    plateau state = PLATEAU_START;
    for (size_t i = 0; i < sizeof losses / sizeof *losses; i++) {
        take_loss(&state, losses[i], 0.5);
        assert(state.scale == scales[i]);
    }
}

int main(void) {
    the_scale_falls_unless_the_loss_is_a_new_best();
    puts("ok");
}
