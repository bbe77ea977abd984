// Tests the parts that need no bindings. `make -C plugin-sdk/c/tests` runs them.

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base.h"
#include "../config.h"
#include "../keyed.h"

static double rate;
static int64_t width;
static bool bias;
static char *path;

static const tr_key keys[] = {
    {.name = "rate", .number = &rate, .fallback = "0.5", .meaning = "A \"rate\".\n"},
    {.name = "width", .integer = &width, .fallback = "32"},
    {.name = "bias", .boolean = &bias, .fallback = "true"},
    {.name = "path", .string = &path, .example = "\"a\""},
    {0},
};

static bool same(const char *a, const char *b) { return a && b ? strcmp(a, b) == 0 : a == b; }

static void discard(tr_failure failure) {
    free(failure.message);
    free(failure.key);
    free(failure.place);
}

static void refused(const tr_key *table, const char *json, const char *key, const char *words) {
    bool ok = tr_parse(table, json);
    tr_failure failure = tr_take_failure();
    if (ok || !same(failure.key, key) || !strstr(failure.message, words)) {
        fprintf(stderr, "%s: %s\n", json, ok ? "taken" : failure.message);
        abort();
    }
    discard(failure);
}

static void values_are_parsed_and_defaults_fill_the_rest(void) {
    assert(tr_parse(keys, " {\"rate\" : -1.5E+2,\n\"width\":-9223372036854775808,"
                          "\"bias\":false,\"p\\u0061th\":\"\"} "));
    assert(rate == -150 && width == INT64_MIN && !bias && same(path, ""));
    assert(tr_parse(keys, "{\"path\":\"é\\\"\\\\\\/\\n\\u00e9\\u20AC\\ud83d\\ude00\"}"));
    assert(rate == 0.5 && width == 32 && bias && same(path, "é\"\\/\né€😀"));
    assert(tr_parse(NULL, "{}"));
}

static void bad_values_blame_their_key(void) {
    const char *cases[][16] = {
        {"rate", "\"1\"", "null", "true", "[[1]]", "{}", "01", "1.", ".5", "+1", "-", "1e", "0x1",
         "nan", "1e999"},
        {"width", "1.0", "1e2", "9223372036854775808", "\"\""},
        {"bias", "1", "tru", "\"true\""},
        {"path", "1", "\"\\x\"", "\"\\u12\"", "\"\\u0000\"", "\"\\ud83d\"", "\"\\ude00\\ude00\"",
         "\"\\ud83d\\u0041\"", "\"\n\"", "\"open"},
    };
    for (size_t k = 0; k < sizeof cases / sizeof *cases; k++) {
        for (const char **value = &cases[k][1]; *value; value++) {
            char *json = tr_format("{\"%s\":%s}", cases[k][0], *value);
            refused(keys, json, cases[k][0], same(cases[k][0], "path") ? "string" : "expected");
            free(json);
        }
    }
}

static void bad_keys_and_malformed_objects_are_refused(void) {
    refused(keys, "{\"rat\":[{}]}", "rat",
            "unknown field `rat`, expected one of `rate`, `width`, `bias`, `path`");
    refused(NULL, "{\"\":1}", "", "there are no fields");
    refused(keys, "{}", "path", "missing field `path`");
    refused(keys, "{\"rate\":1,\"rate\":1}", "rate", "duplicate");
    const char *bad[] = {"", "[]", "{", "{,}", "{}{}", "{\"rate\"}", "{\"rate\":1,}", "{rate:1}"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) refused(keys, bad[i], NULL, "object");
}

// Each text is cut short in an allocation of its own size, so that a sanitizer sees any overrun.
static void damaged_json_is_taken_or_refused_cleanly(void) {
    const char whole[] =
        "{\"rate\":-1.5e2,\"width\":7,\"bias\":true,\"path\":\"\\ud83d\\ude00\\n\"}";
    const char noise[] = "\"\\u{}[]:,-+.e0d \xff";
    for (uint64_t key = 0; key < 20000; key++) {
        int length = key % 2 ? (int)sizeof whole - 1 : 1 + (int)tr_below(key, 0, sizeof whole - 1);
        char *json = tr_format("%.*s", length, whole);
        for (uint64_t i = 1; i <= key % 3; i++)
            json[tr_below(key, 2 * i, length)] = noise[tr_below(key, 2 * i + 1, sizeof noise - 1)];
        bool ok = tr_parse(keys, json);
        assert(ok != tr_failed());
        discard(tr_take_failure());
        free(json);
    }
}

static void the_schema_follows_the_table(void) {
    char *schema = tr_schema(keys);
    assert(same(schema, "{\"type\":\"object\",\"additionalProperties\":false,\"properties\":{"
                        "\"rate\":{\"type\":\"number\",\"default\":0.5,"
                        "\"description\":\"A \\u0022rate\\u0022.\\u000a\"},"
                        "\"width\":{\"type\":\"integer\",\"default\":32},"
                        "\"bias\":{\"type\":\"boolean\",\"default\":true},"
                        "\"path\":{\"type\":\"string\",\"examples\":[\"a\"]}},"
                        "\"required\":[\"path\"]}"));
    free(schema);
}

static void utf8_ends_at_the_first_bad_byte(void) {
    assert(tr_utf8_span("aé€😀") == 10);
    const char *bad[] = {"a\x80", "a\xc3", "a\xc0\xaf", "a\xed\xa0\x80", "a\xf4\x90\x80\x80"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) assert(tr_utf8_span(bad[i]) == 1);
}

static void random_numbers_are_those_of_the_rust_sdk(void) {
    assert(tr_bits(7, 3) == 0x88d1e30f51a6f8b7);
    assert(tr_key_at(7, 3) == 0x9a739c658f045980);
    assert(tr_key_named(7, "é") == 0x21bad5f8dccbccdd);
    assert(tr_below(7, 0, 1000000) == 12846);
    assert(tr_uniform(7, 3) == 0.5344526f);
    assert(fabsf(tr_normal(7, 3) + 0.7127278f) < 1e-6f);
}

int main(void) {
    values_are_parsed_and_defaults_fill_the_rest();
    bad_values_blame_their_key();
    bad_keys_and_malformed_objects_are_refused();
    damaged_json_is_taken_or_refused_cleanly();
    the_schema_follows_the_table();
    utf8_ends_at_the_first_bad_byte();
    random_numbers_are_those_of_the_rust_sdk();
    puts("ok");
}
