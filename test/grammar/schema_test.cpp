#include "grammar_checks.hpp"

namespace backplane::test {
namespace {

void check_schema(const std::string &schema, const Texts &good, const Texts &bad) {
    check_texts(Kind::json_schema, schema, good, bad);
}

void check_refused(const std::string &schema, const std::string &words) {
    check_refusal(Kind::json_schema, schema, words);
}

void check_format(const std::string &name, Texts good, Texts bad) {
    for (Texts *texts : {&good, &bad}) {
        for (std::string &text : *texts) {
            text = '"' + text + '"';
        }
    }
    check_schema(R"({"format": ")" + name + "\"}", good, bad);
}

} // namespace

TEST_CASE("an empty schema allows JSON and nothing else") {
    check_schema("{}", {"null", "-1.5e-3", R"("\u0041\ud83d\ude00\/é")", R"([{"a": [true]}, {}])"},
                 {"", "01", "1.", "1e999", "[1,]", "{a:1}", "\"\n\"", R"("\ud83d")", R"("\x")"});
}

TEST_CASE("white space is bounded") {
    check_schema(
        "{}",
        {"{\n  \"a\": [\n\t1,\r\n\t2\n  ]\n}", "[ 1, 2 ]", "[1,\n" + repeated(" ", 64) + "2]"},
        {" 1", "1\n", "[1,  2]", "[1,\n\n2]", "[1,\n" + repeated(" ", 65) + "2]"});
}

TEST_CASE("properties keep the schema's order, and others follow them") {
    check_schema(
        R"({"properties": {"z": {"type": "integer"}, "a": {}, "m": {}}, "required": ["a"]})",
        {R"({"a":1})", R"({"z":1,"a":1,"m":1,"zz":"x","":1})"},
        {R"({"a":1,"z":1})", R"({"z":1})", R"({"a":1,"z":"x"})", R"({"a":1,"\u007a":"x"})",
         R"({"a":1,"a":1})"});
    check_schema(R"({"allOf": [{"properties": {"c": {}}}, {"$ref": "#/$defs/b"}],
                     "properties": {"a": {}}, "required": ["a", "b", "c"],
                     "$defs": {"b": {"properties": {"b": {}}}}})",
                 {R"({"c":1,"b":1,"a":1})"}, {R"({"a":1,"b":1,"c":1})"});
    check_schema(R"({"properties": {"é\n": false}})", {R"({"é":1})"},
                 {R"({"é\n":1})", R"({"\u00E9\u000a":1})"});
}

TEST_CASE("other properties follow their patterns, names and counts") {
    check_schema(R"({"properties": {"xa": {"minimum": 5}}, "additionalProperties": {"type": "null"},
                     "patternProperties": {"^x": {"type": "integer"}, "y$": {"maximum": 1}}})",
                 {R"({"xa":5,"xy":1,"y":"s","b":null})"},
                 {R"({"xa":5.5})", R"({"xy":2})", R"({"xy":0.5})", R"({"b":1})"});
    check_schema(R"({"propertyNames": {"maxLength": 1}, "minProperties": 1, "maxProperties": 2})",
                 {R"({"a":1,"b":1})"}, {"{}", R"({"ab":1})", R"({"a":1,"b":1,"c":1})"});
    check_schema(R"({"properties": {"a": {}, "b": {}}, "minProperties": 2})",
                 {R"({"a":1,"b":1})", R"({"b":1,"c":1})"}, {R"({"a":1})", R"({"c":1,"c":1})"});
    check_schema(R"({"properties": {"a": {}, "b": {}}, "dependentRequired": {"b": ["a"]},
                     "unevaluatedProperties": true})",
                 {"{}", R"({"a":1})", R"({"a":1,"b":1})", "1"}, {R"({"b":1})"});
}

TEST_CASE("arrays follow their items and counts") {
    check_schema(
        R"({"prefixItems": [{"const": 1}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3})",
        {"[1,null]", "[1,null,null]"}, {"[1]", "[null,null]", "[1,null,null,null]"});
    check_schema(R"({"items": [{}, {}], "additionalItems": false})", {"[]", "[1,2]"}, {"[1,2,3]"});
    check_schema(R"({"contains": {"const": 1}, "maxItems": 3})", {"[1]", "[2,1,2]"},
                 {"[]", "[2,2]", "[1,1,1,1]"});
}

TEST_CASE("numbers keep to their bounds and steps") {
    const auto grammar =
        compiled(Kind::json_schema,
                 R"({"minimum": -1.25e1, "exclusiveMaximum": 101.5, "multipleOf": 1.75})");
    for (int quarters = -80; quarters <= 440; ++quarters) {
        INFO(quarters / 4.0);
        CHECK(matches(*grammar, fmt::format("{}", quarters / 4.0)) ==
              (quarters >= -50 && quarters < 406 && quarters % 7 == 0));
    }
    check_schema(R"({"type": "integer", "minimum": 9007199254740993})", {"9007199254740993"},
                 {"9007199254740992", "9007199254740993.0"});
    check_schema(R"({"minimum": 0, "exclusiveMinimum": true, "exclusiveMaximum": 1})",
                 {"0.001", "1e-05", "0.9999999999999999"},
                 {"0", "0.0", "-0", "1", "1e1", "0.99999999999999999999"});
}

TEST_CASE("strings are counted in characters, however those are written") {
    check_schema(R"({"minLength": 2, "maxLength": 3, "pattern": "é"})",
                 {R"("é\n")", R"("\ud83d\ude00\u00e9😀")"},
                 {R"("\u00e9")", R"("éabc")", R"("ab")"});
    check_schema(R"({"enum": ["a\"b", 1.50, null, [1], {"k": true}], "maxLength": 3})",
                 {R"("a\"b")", "1.5", "null", "[1]", R"({"k": true})"},
                 {R"("a")", "[]", "{}", "1"});
}

TEST_CASE("formats are enforced") {
    check_format("date", {"2024-02-29", "2000-02-29"}, {"2023-02-29", "1900-02-29", "2024-04-31"});
    check_format("date-time", {"1985-04-12T23:20:50.52Z"}, {"1985-04-12T23:20:50", "1985-04-12"});
    check_format("duration", {"P1Y2M3DT4H", "P2W"}, {"P", "PT", "P1Y2W"});
    check_format("email", {"a.b+c@example.org"}, {"a..b@example.org", "a@", "a@-b"});
    check_format("hostname", {"a-b.example"},
                 {"a_b", "xn--a", repeated("a", 64), repeated("a.", 127) + "a"});
    check_format("ipv4", {"192.0.2.255"}, {"192.0.2.256", "192.0.02.1"});
    check_format("ipv6", {"::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7::"},
                 {"1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"});
    check_format("uri", {"https://u@example.org:80/a%20b?c#d", "urn:a:b"}, {"/a", "a:b c", "a:%x"});
    check_format("uuid", {"123e4567-e89b-12d3-a456-426614174000"}, {"123e4567"});
    check_format("int32", {"a format that JSON Schema does not define is an annotation"}, {});
}

TEST_CASE("oneOf, not and if are exact") {
    check_schema(R"({"oneOf": [{"type": "integer"}, {"minimum": 2, "type": "number"}]})",
                 {"1", "2.5"}, {"2", "2.0", "1.5"});
    check_schema(
        R"({"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
        {R"({"a":1})", R"({"b":1})"}, {"{}", R"({"a":1,"b":1})", "1"});
    check_schema(R"({"oneOf": [{"items": {"type": "string"}}, {"items": {"type": "null"}}]})",
                 {"[null]", R"(["a"])"}, {"[]", R"(["a",null])"});
    check_schema(R"({"not": {"additionalProperties": {"type": "null"}}})", {R"({"a":null,"b":1})"},
                 {"{}", R"({"a":null})", R"({"a":1,"a":null})", "1"});
    check_schema(R"({"properties": {"k": {}, "v": {}}, "if": {"properties": {"k": {"const": 1}}},
                     "then": {"required": ["v"]}, "else": {"properties": {"v": false}}})",
                 {R"({"k":1,"v":1})", R"({"v":1})", R"({"k":2})"},
                 {"{}", R"({"k":1})", R"({"k":2,"v":1})"});
}

TEST_CASE("references may be recursive, escaped or by id") {
    check_schema(R"({"$id": "https://example.org/a/root", "type": "array", "items": {"anyOf": [
                       {"$ref": "#"}, {"$ref": "#/$defs/a~1b%20c"}, {"$ref": "../a/two"}, {"$ref": "#three"}]},
                     "$defs": {"a/b c": {"const": 1}, "x": {"$id": "two", "const": 2},
                               "y": {"$anchor": "three", "const": 3}}})",
                 {"[[1,[2]],3]"}, {"[[4]]", "1"});
    const std::string with_sibling = R"("$ref": "#/$defs/a", "minimum": 1, "$defs": {"a": {}}})";
    check_schema("{" + with_sibling, {"1"}, {"0"});
    check_schema(R"({"$schema": "http://json-schema.org/draft-07/schema#", )" + with_sibling, {"0"},
                 {});
}

TEST_CASE("what cannot be enforced is refused by name") {
    check_refused(R"({"properties": {"tags": {"uniqueItems": true}}})",
                  "#/properties/tags/uniqueItems");
    check_refused(R"({"not": {"uniqueItems": true}})", "uniqueItems");
    check_refused(R"({"minProperties": 2})", "minProperties");
    check_refused(R"({"contains": {}, "minContains": 2})", "#/minContains");
    check_refused(R"({"contains": {}, "maxContains": 2})", "#/maxContains");
    check_refused(R"({"allOf": [{}], "unevaluatedProperties": false})", "#/unevaluatedProperties");
    check_refused(R"({"items": {"$dynamicRef": "#a"}})", "#/items/$dynamicRef");
    check_refused(R"({"$ref": "https://example.org/a"})", "nothing is fetched");
    check_refused(R"({"anyOf": [{"pattern": "(a)\\1"}]})", "#/anyOf/0/pattern");
    check_refused(R"({"maxLength": "3"})", "#/maxLength: it must be a number");
    check_refused(R"({"multipleOf": 0})", "#/multipleOf");
    check_refused(R"({"anyOf": [{"$ref": "#"}]})", "refers to itself");
    check_refused(R"({"$ref": "#"})", "further references");
    check_refused(R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "no value satisfies");
    check_refused(R"({"type": "array", "minItems": 1, "items": {"$ref": "#"}})",
                  "no value satisfies");
    check_refused("{'type': 'object'}", "not valid JSON");

    std::string dependencies = R"("a": [])";
    for (int index = 0; index < 11; ++index) {
        dependencies += fmt::format(R"(, "a{0}": ["b{0}"])", index);
    }
    check_refused(R"({"dependentRequired": {)" + dependencies + "}}", "limit of 1024 forms");
}

TEST_CASE("large enumerations and objects compile") {
    std::string values = "0";
    std::string properties = R"("a": {})";
    for (int index = 0; index < 5000; ++index) {
        values += fmt::format(R"(, "v{}")", index);
        properties += fmt::format(R"(, "p{}": {{"type": "integer"}})", index);
    }
    check_schema(R"({"enum": [)" + values + "]}", {R"("v4999")"}, {R"("v5000")"});
    check_schema(R"({"properties": {)" + properties + "}}", {R"({"p7":1,"p4999":2})"},
                 {R"({"p7":"x"})"});
}

} // namespace backplane::test
