#include "config.h"

#include <stdlib.h>
#include <string.h>

#include "base.h"
#include "json.h"

static size_t count_keys(const tr_key *keys) {
    size_t count = 0;
    while (keys && keys[count].name) count++;
    return count;
}

static const char *type_name(const tr_key *key) {
    return key->number ? "number" : key->integer ? "integer" : key->boolean ? "boolean" : "string";
}

static bool read_value(const tr_key *key, const char **at) {
    if (key->number) return tr_json_number(at, key->number);
    if (key->integer) return tr_json_integer(at, key->integer);
    if (key->boolean) {
        *key->boolean = tr_json_word(at, "true");
        return *key->boolean || tr_json_word(at, "false");
    }
    free(*key->string);
    *key->string = tr_json_string(at);
    return *key->string != NULL;
}

static bool refuse_value(const tr_key *key, const char *at) {
    const char *wanted = key->number    ? "a number"
                         : key->integer ? "a whole number of at most 64 bits"
                         : key->boolean ? "true or false"
                                        : "a string";
    char first = tr_json_peek(&at);
    if (first == '"' && key->string)
        return tr_fail_key(key->name, "the string is malformed, or holds a NUL");
    const char *kind = first == '"'   ? "a string"
                       : first == '[' ? "a list"
                       : first == '{' ? "a table"
                                      : NULL;
    if (kind) return tr_fail_key(key->name, "expected %s, not %s", wanted, kind);
    int length = (int)strcspn(at, ",} \t\r\n");
    return tr_fail_key(key->name, "expected %s, not `%.*s`", wanted, length, at);
}

// The host knows these words, and adds a suggestion to them.
static bool refuse_name(const tr_key *keys, const char *name) {
    char *known = NULL;
    for (const tr_key *key = keys; key && key->name; key++)
        tr_append(&known, "%s`%s`", known ? ", " : "expected one of ", key->name);
    tr_fail_key(name, "unknown field `%s`, %s", name, known ? known : "there are no fields");
    free(known);
    return false;
}

static bool refuse_syntax(void) { return tr_fail("expected a JSON object"); }

static bool read_named(const tr_key *keys, bool *given, const char *name, const char **at) {
    for (const tr_key *key = keys; key && key->name; key++) {
        if (strcmp(key->name, name) != 0) continue;
        if (given[key - keys]) return tr_fail_key(name, "duplicate field `%s`", name);
        given[key - keys] = true;
        return read_value(key, at) || refuse_value(key, *at);
    }
    return refuse_name(keys, name);
}

static bool read_member(const tr_key *keys, bool *given, const char **at) {
    char *name = tr_json_string(at);
    bool ok = name && tr_json_word(at, ":") ? read_named(keys, given, name, at) : refuse_syntax();
    free(name);
    return ok;
}

static bool read_object(const tr_key *keys, bool *given, const char *at) {
    if (!tr_json_word(&at, "{")) return refuse_syntax();
    if (tr_json_peek(&at) != '}') {
        do {
            if (!read_member(keys, given, &at)) return false;
        } while (tr_json_word(&at, ","));
    }
    return (tr_json_word(&at, "}") && !tr_json_peek(&at)) || refuse_syntax();
}

static bool fall_back(const tr_key *key) {
    const char *at = key->fallback;
    if (!at) return tr_fail_key(key->name, "missing field `%s`", key->name);
    if (read_value(key, &at) && !tr_json_peek(&at)) return true;
    return tr_fail("the fallback of `%s` is not a JSON %s", key->name, type_name(key));
}

bool tr_parse(const tr_key *keys, const char *json) {
    size_t count = count_keys(keys);
    bool *given = tr_alloc(count + 1, sizeof *given);
    bool ok = read_object(keys, given, json);
    for (size_t i = 0; ok && i < count; i++) ok = given[i] || fall_back(&keys[i]);
    free(given);
    return ok;
}

char *tr_schema(const tr_key *keys) {
    char *properties = tr_format("{"), *required = tr_format("[");
    for (const tr_key *key = keys; key && key->name; key++) {
        if (key != keys) tr_append(&properties, ",");
        tr_json_quote(&properties, key->name);
        tr_append(&properties, ":{\"type\":\"%s\"", type_name(key));
        if (key->fallback) tr_append(&properties, ",\"default\":%s", key->fallback);
        if (key->example) tr_append(&properties, ",\"examples\":[%s]", key->example);
        if (key->meaning) {
            tr_append(&properties, ",\"description\":");
            tr_json_quote(&properties, key->meaning);
        }
        tr_append(&properties, "}");

        if (key->fallback) continue;
        if (required[1]) tr_append(&required, ",");
        tr_json_quote(&required, key->name);
    }
    char *schema = tr_format("{\"type\":\"object\",\"additionalProperties\":false,"
                             "\"properties\":%s},\"required\":%s]}",
                             properties, required);
    free(properties);
    free(required);
    return schema;
}

char *tr_declaring_schema(const tr_key *keys, unsigned depends_on) {
    static const char *const names[] = {"randomness", "batch",      "padding",
                                        "target",     "unlabelled", "order"};
    char *plain = tr_schema(keys), *schema = tr_format("{\"x-depends-on\":[");
    const char *comma = "";
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (!(depends_on >> i & 1)) continue;
        tr_append(&schema, "%s\"%s\"", comma, names[i]);
        comma = ",";
    }
    tr_append(&schema, "],%s", plain + 1);
    free(plain);
    return schema;
}
