// Points in the plane, from lines of `x y label`.

#include <errno.h>
#include <stdio.h>

#include "kinds/dataset.h"
#include "points.h"

typedef struct {
    float position[2];
    char *label;
    unsigned line;
} point;

// These last as long as the instance, which is opened once.
static char *path;
static TR_LIST(point) points;
static TR_LIST(char *) classes;

static const tr_key keys[] = {
    {.name = "path",
     .string = &path,
     .example = "\"points.txt\"",
     .meaning = "A text file with `x y label` on each line."},
    {0},
};

static bool add_point(char *text, unsigned line) {
    point point = {.line = line};
    const char *label = parse_point(text, point.position);
    if (!label) return tr_fail("%s:%u: expected `x y label`", path, line);
    if (label[tr_utf8_span(label)]) return tr_fail("%s:%u: the label is not UTF-8", path, line);
    point.label = tr_format("%s", label);
    *TR_PUSH(&points) = point;
    return true;
}

static bool read_points(void) {
    FILE *file = fopen(path, "r");
    if (!file) return tr_fail_key("path", "%s: %s", path, strerror(errno));
    char *text = NULL;
    size_t room = 0;
    bool ok = true;
    for (unsigned line = 1; ok && getline(&text, &room, file) > 0; line++)
        ok = is_blank(text) || add_point(text, line);
    if (ferror(file)) ok = tr_fail_key("path", "%s: %s", path, strerror(errno));
    free(text);
    fclose(file);
    return ok && (points.len || tr_fail_key("path", "%s has no points", path));
}

static bool open_dataset(const tr_role *role) {
    if (!read_points()) return false;
    if (role->training.is_some) {
        // A class must have the number that it had in training.
        const tr_field *target = tr_find_field(&role->training.val, "target", TR_INT64);
        if (!target) return false;
        for (size_t i = 0; i < target->classes.len; i++)
            *TR_PUSH(&classes) = tr_c_string(target->classes.ptr[i]);
    } else {
        for (size_t i = 0; i < points.len; i++) *TR_PUSH(&classes) = points.ptr[i].label;
        classes.len = sort_distinct(classes.ptr, classes.len);
    }
    return true;
}

static bool describe(tr_description *data) {
    data->length = points.len;
    tr_add_field(data, "input", TR_FLOAT32, TR_SHAPE(2));
    tr_add_class_field(data, "target", classes.ptr, classes.len);
    return true;
}

static bool get(uint64_t index, tr_sample *sample) {
    const point *point = &points.ptr[index];
    size_t target = place_of(point->label, classes.ptr, classes.len);
    if (target == classes.len)
        return tr_fail("%s:%u: the training set has no class `%s`", path, point->line,
                       point->label);
    memcpy(tr_add_floats(&sample->tensors, "input", TR_SHAPE(2)), point->position,
           sizeof point->position);
    *tr_add_int64s(&sample->tensors, "target", TR_SCALAR) = target;
    return true;
}

static tr_string name(uint64_t index) { return tr_text("%s:%u", path, points.ptr[index].line); }

const tr_dataset dataset_plugin = {
    .keys = keys, .open = open_dataset, .describe = describe, .get = get, .name = name};
