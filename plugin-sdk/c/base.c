#include "base.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *or_trap(void *memory) {
    if (memory) return memory;
    fputs("out of memory\n", stderr);
    abort();
}

void *tr_alloc(size_t count, size_t size) {
    static max_align_t nothing;
    return count ? or_trap(calloc(count, size)) : &nothing;
}

void *tr_copy(const void *items, size_t count, size_t size) {
    void *copy = tr_alloc(count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

void *tr_grow(void *items, size_t count, size_t size) {
    // Lists record no capacity. Asking for a power of two makes most of these calls free.
    size_t bytes = size;
    while (bytes / size <= count) {
        if (bytes > SIZE_MAX / 2) return or_trap(NULL);
        bytes *= 2;
    }
    char *grown = or_trap(realloc(count ? items : NULL, bytes));
    memset(grown + count * size, 0, size);
    return grown;
}

char *tr_vformat(const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    char *text = or_trap(length < 0 ? NULL : malloc((size_t)length + 1));
    vsnprintf(text, (size_t)length + 1, format, arguments);
    return text;
}

char *tr_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = tr_vformat(format, arguments);
    va_end(arguments);
    return text;
}

void tr_append(char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *head = *text, *tail = tr_vformat(format, arguments);
    va_end(arguments);
    *text = tr_format("%s%s", head ? head : "", tail);
    free(head);
    free(tail);
}

size_t tr_utf8_span(const char *text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t span = 0;;) {
        unsigned lead = bytes[span];
        if (lead == 0 || (lead & 0xc0) == 0x80 || lead >= 0xf8) return span;
        int more = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
        uint32_t code = lead & (0x7f >> more);
        for (int i = 1; i <= more; i++) {
            if ((bytes[span + i] & 0xc0) != 0x80) return span;
            code = code << 6 | (bytes[span + i] & 0x3f);
        }
        if (code < least[more] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return span;
        span += 1 + more;
    }
}

static tr_failure failure;

bool tr_failed(void) { return failure.message != NULL; }

bool tr_fail_at(const char *function, const char *file, int line, const char *format, ...) {
    if (tr_failed()) return false;
    va_list arguments;
    va_start(arguments, format);
    failure.message = tr_vformat(format, arguments);
    va_end(arguments);
    failure.place = tr_format("%s (%s:%d)", function, file, line);
    return false;
}

bool tr_fail_key(const char *key, const char *format, ...) {
    if (tr_failed()) return false;
    va_list arguments;
    va_start(arguments, format);
    failure.message = tr_vformat(format, arguments);
    va_end(arguments);
    failure.key = tr_format("%s", key);
    return false;
}

tr_failure tr_take_failure(void) {
    tr_failure taken = failure;
    failure = (tr_failure){0};
    return taken;
}
