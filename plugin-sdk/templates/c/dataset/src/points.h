#ifndef POINTS_H
#define POINTS_H

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t\r\n\v\f"

static inline bool is_blank(const char *line) { return line[strspn(line, SPACES)] == '\0'; }

// Reads `x y label`. Gives the label, which it cuts out of `line`, or NULL if the line is bad.
static inline char *parse_point(char *line, float position[2]) {
    for (int axis = 0; axis < 2; axis++) {
        char *end;
        position[axis] = strtof(line, &end);
        if (end == line || !strspn(end, SPACES) || !isfinite(position[axis])) return NULL;
        line = end + strspn(end, SPACES);
    }
    char *end = line + strcspn(line, SPACES);
    if (end == line || !is_blank(end)) return NULL;
    *end = '\0';
    return line;
}

static inline int by_text(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

// Moves one of each label to the front, in order, and gives their number.
static inline size_t sort_distinct(char **labels, size_t count) {
    qsort(labels, count, sizeof *labels, by_text);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (kept == 0 || strcmp(labels[i], labels[kept - 1]) != 0) labels[kept++] = labels[i];
    return kept;
}

// Where `label` is among `classes`, or `count` if it is not.
static inline size_t place_of(const char *label, char *const *classes, size_t count) {
    size_t place = 0;
    while (place < count && strcmp(classes[place], label) != 0) place++;
    return place;
}

#endif
