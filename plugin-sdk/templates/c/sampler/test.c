#include <assert.h>
#include <stdio.h>

#include "window.h"

static void the_length_is_a_share_rounded_up(void) {
    assert(window_length(10, 1) == 10 && window_length(10, 0.25) == 3);
    assert(window_length(10, 0.001) == 1 && window_length(0, 0.5) == 0);
}

static void a_whole_window_has_each_index_once_in_order(void) {
    for (uint64_t start = 0; start < 7; start++)
        for (uint64_t position = 0; position < 7; position++)
            assert(window_index(7, start, position) == (start + position) % 7);
}

int main(void) {
    the_length_is_a_share_rounded_up();
    a_whole_window_has_each_index_once_in_order();
    puts("ok");
}
