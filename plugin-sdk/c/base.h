// Memory, text and errors. Like config.h and keyed.h, this needs no bindings and builds natively.

#ifndef TRAINER_BASE_H
#define TRAINER_BASE_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#define TR_PRINTF(place) __attribute__((format(printf, place, place + 1)))

// Running out of memory traps, so nothing here returns NULL.

// Zeroed room for the elements of a list. The bindings never free an empty list, so a count of 0
// gives a pointer that must not be freed.
void *tr_alloc(size_t count, size_t size);
// As `tr_alloc`, filled from `items`.
void *tr_copy(const void *items, size_t count, size_t size);
// Moves a list's `count` elements to where there is room for one more, which is zeroed.
void *tr_grow(void *items, size_t count, size_t size);

// A list laid out as those of the bindings are.
#define TR_LIST(type)                                                                              \
    struct {                                                                                       \
        type *ptr;                                                                                 \
        size_t len;                                                                                \
    }

// Appends a zeroed element to any list, and gives its address. Elements may move.
#define TR_PUSH(list)                                                                              \
    ((list)->ptr = tr_grow((list)->ptr, (list)->len, sizeof *(list)->ptr),                         \
     &(list)->ptr[(list)->len++])

// A new string, for the caller to free.
char *tr_format(const char *format, ...) TR_PRINTF(1);
char *tr_vformat(const char *format, va_list arguments);
// Adds to a string on the heap, which may start as NULL.
void tr_append(char **text, const char *format, ...) TR_PRINTF(2);
// The number of bytes at the start of `text` that are valid UTF-8.
size_t tr_utf8_span(const char *text);

// Both fail the call under way, and return false. Only the first error of a call is kept, so
// several steps may share one check.
#define tr_fail(...) tr_fail_at(__func__, __FILE__, __LINE__, __VA_ARGS__)
// Blames a config key, so that the host can point at its line.
bool tr_fail_key(const char *key, const char *format, ...) TR_PRINTF(2);

bool tr_fail_at(const char *function, const char *file, int line, const char *format, ...)
    TR_PRINTF(4);
bool tr_failed(void);

typedef struct {
    char *message, *key, *place;
} tr_failure;

// Hands over the error, and forgets it. Each string is NULL or the caller's to free.
tr_failure tr_take_failure(void);

#endif
