#include <assert.h>
#include <stdio.h>

#include "points.h"

static void a_line_gives_a_position_and_a_label(void) {
    char line[] = " 0.25\t-1.5e1 inside\r\n";
    float position[2];
    const char *label = parse_point(line, position);
    assert(label && strcmp(label, "inside") == 0);
    assert(position[0] == 0.25f && position[1] == -15);
}

static void bad_lines_are_refused(void) {
    char lines[][16] = {"1 2", "1 2 \n", "1 a", "1-2 a", "1 2a", "1 2 a b", "nan 2 a", "1 1e99 a"};
    float position[2];
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        assert(!parse_point(lines[i], position));
}

static void classes_are_the_sorted_distinct_labels(void) {
    char *labels[] = {"out", "in", "out", "edge", "in"};
    assert(sort_distinct(labels, 5) == 3);
    assert(place_of("edge", labels, 3) == 0 && place_of("out", labels, 3) == 2);
    assert(place_of("other", labels, 3) == 3);
}

int main(void) {
    a_line_gives_a_position_and_a_label();
    bad_lines_are_refused();
    classes_are_the_sorted_distinct_labels();
    puts("ok");
}
