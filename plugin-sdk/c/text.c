#include <stdlib.h>
#include <string.h>

#include "trainer.h"

tr_string tr_adopt(char *text) {
    // The host would take bytes that are not UTF-8 for a trap, and lose the message.
    char *end = text;
    while (*(end += tr_utf8_span(end))) *end = '?';
    if (end != text) return (tr_string){(uint8_t *)text, (size_t)(end - text)};
    free(text);
    return (tr_string){tr_alloc(0, 1), 0};
}

tr_string tr_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = tr_vformat(format, arguments);
    va_end(arguments);
    return tr_adopt(text);
}

char *tr_c_string(tr_string string) {
    return memcpy(tr_alloc(string.len + 1, 1), string.ptr, string.len);
}

bool tr_equals(tr_string string, const char *text) {
    return string.len == strlen(text) && memcmp(string.ptr, text, string.len) == 0;
}

void tr_log(trainer_plugin_host_level_t level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tr_string message = tr_adopt(tr_vformat(format, arguments));
    va_end(arguments);
    trainer_plugin_host_log(level, &message);
    contract_string_free(&message);
}
