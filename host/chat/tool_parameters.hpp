// What a format of calls needs to know of a tool's JSON Schema.
#pragma once

#include "messages.hpp"
#include "tool_format.hpp"

namespace backplane {

// The only parameter that a model is shown for a custom tool.
constexpr std::string_view custom_parameter = "input";

// Returns the schema that the prompt shows for the tool.
std::string_view shown_parameters(const Tool &tool);

// Returns the text in JSON's quotes, which are also Lark's.
std::string json_string(std::string_view text);

// One argument, in a format that writes each by itself. Where a string is bare, only the schema
// tells the string "1" from the number.
struct Parameter {
    enum Type : unsigned {
        string_type = 1,
        integer_type = 2,
        fraction_type = 4,
        array_type = 8,
        object_type = 16,
        null_value = 32,
        true_value = 64,
        false_value = 128,
        any_type = 255,
    };

    struct Constant {
        Type type;
        std::string_view json;
        std::string_view python; // which is how templates write it
    };
    static constexpr Constant constants[] = {{null_value, "null", "None"},
                                             {true_value, "true", "True"},
                                             {false_value, "false", "False"}};

    // Returns the bytes that the JSON of its numbers, arrays and objects can begin with.
    std::string first_bytes() const;

    // Returns whether a value that begins with this text may turn out to be no string.
    bool may_be_no_string(std::string_view start) const;

    // Returns the JSON that a whole value stands for.
    std::string to_json(std::string_view value) const;

    std::string name;
    bool is_required = false;

    // Each of these stands alone, with all that it refers to.
    std::string string_schema; // admits only its strings
    std::string json_schema;   // admits only its numbers, arrays and objects

    unsigned types = any_type;  // those that a valid value may have
    bool has_only_types = true; // every value of those types is valid
};

struct ToolParameters {
    // Throws std::invalid_argument, which names the keyword that the format cannot enforce.
    // `split_bytes` counts the schemas of single parameters, over all the tools of a request.
    ToolParameters(const Tool &tool, const ToolFormat &format, size_t &split_bytes);

    // Returns null if the tool has no such parameter.
    const Parameter *find(std::string_view name) const;

    // The schema of all the arguments. If the tool's own lists properties and is silent on others,
    // this admits no others.
    std::string schema;

    // These are set for the notations `members` and `keywords`.
    std::vector<Parameter> named;
    std::optional<Parameter> others;
};

} // namespace backplane
