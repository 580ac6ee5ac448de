// A JSON document that keeps the order of its members and the digits of its numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace backplane::grammar {

struct JsonValue {
    enum class Kind : uint8_t { null, boolean, number, string, array, object };

    // Throws std::invalid_argument. Of members with the same key, the last is kept.
    static JsonValue parse(std::string_view text);

    bool is(Kind wanted) const { return kind == wanted; }
    bool is_true() const { return kind == Kind::boolean && text == "true"; }

    // Returns null if there is no such member.
    const JsonValue *find(std::string_view wanted) const;

    Kind kind = Kind::null;
    std::string key;              // if it is a member
    std::string text;             // of a string, a number or a Boolean
    std::vector<JsonValue> items; // elements or members
    std::vector<uint32_t> by_key; // indexes into `items`
};

} // namespace backplane::grammar
