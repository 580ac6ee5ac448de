// Values as text, in Python's notation and in JSON.
#pragma once

#include <optional>
#include <string>

#include "value.hpp"

namespace backplane::jinja {

// What {{ value }} writes.
void print(const Value &value, Text &out);
Text to_text(const Value &value);

// As Python's json.dumps takes it.
struct JsonStyle {
    bool ascii_only = false;
    bool sorts_keys = false;
    std::optional<Text> indent;
    Text item_separator{", "};
    Text key_separator{": "};
};

Text to_json(const Value &value, const JsonStyle &style);

} // namespace backplane::jinja
