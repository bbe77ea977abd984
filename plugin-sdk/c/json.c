#include "json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base.h"

char tr_json_peek(const char **at) {
    *at += strspn(*at, " \t\r\n");
    return **at;
}

bool tr_json_word(const char **at, const char *word) {
    tr_json_peek(at);
    if (strncmp(*at, word, strlen(word)) != 0) return false;
    *at += strlen(word);
    return true;
}

// The end of one digit or more, or NULL.
static const char *digits_end(const char *at) {
    size_t count = strspn(at, "0123456789");
    return count ? at + count : NULL;
}

// The end of a number by JSON's grammar, which is stricter than strtod's, or NULL.
static const char *number_end(const char *at) {
    if (*at == '-') at++;
    at = *at == '0' ? at + 1 : digits_end(at);
    if (at && *at == '.') at = digits_end(at + 1);
    if (at && (*at == 'e' || *at == 'E')) at = digits_end(at + 1 + (at[1] == '+' || at[1] == '-'));
    return at;
}

bool tr_json_number(const char **at, double *number) {
    tr_json_peek(at);
    char *end;
    double value = strtod(*at, &end);
    if (end != number_end(*at) || !isfinite(value)) return false;
    *number = value;
    *at = end;
    return true;
}

bool tr_json_integer(const char **at, int64_t *integer) {
    tr_json_peek(at);
    char *end;
    errno = 0;
    int64_t value = strtoll(*at, &end, 10);
    if (end != number_end(*at) || errno == ERANGE) return false;
    *integer = value;
    *at = end;
    return true;
}

// The UTF-16 unit of a `\uXXXX`, or 0.
static uint32_t read_unit(const char **at) {
    if (strncmp(*at, "\\u", 2) != 0) return 0;
    char hex[5] = {0};
    for (int i = 0; i < 4; i++) {
        hex[i] = (*at)[2 + i];
        if (!hex[i] || !strchr("0123456789abcdefABCDEF", hex[i])) return 0;
    }
    *at += 6;
    return (uint32_t)strtoul(hex, NULL, 16);
}

// The code point of the escape at `*at`, or 0.
static uint32_t read_escape(const char **at) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, (*at)[1], sizeof letters - 1);
    if (letter) {
        *at += 2;
        return (uint32_t)meanings[letter - letters];
    }
    uint32_t high = read_unit(at);
    if (high < 0xd800 || high >= 0xe000) return high;
    uint32_t low = read_unit(at);
    if (high >= 0xdc00 || low < 0xdc00 || low >= 0xe000) return 0;
    return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
}

static char *write_utf8(char *out, uint32_t code) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(leads[more] | code >> 6 * more);
    while (more--) *out++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return out;
}

char *tr_json_string(const char **at) {
    if (tr_json_peek(at) != '"') return NULL;
    const char *in = *at + 1;
    // No escape is shorter than what it stands for.
    char *string = tr_alloc(strlen(in) + 1, 1), *out = string;
    while (*in != '"' && (unsigned char)*in >= ' ') {
        if (*in != '\\') {
            *out++ = *in++;
            continue;
        }
        uint32_t code = read_escape(&in);
        if (!code) goto refuse;
        out = write_utf8(out, code);
    }
    if (*in != '"') goto refuse;
    *at = in + 1;
    return string;

refuse:
    free(string);
    return NULL;
}

void tr_json_quote(char **json, const char *string) {
    tr_append(json, "\"");
    for (const unsigned char *c = (const unsigned char *)string; *c; c++) {
        if (*c < ' ' || *c == '"' || *c == '\\') tr_append(json, "\\u%04x", *c);
        else tr_append(json, "%c", *c);
    }
    tr_append(json, "\"");
}
