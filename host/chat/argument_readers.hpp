// Turns the arguments of a call into JSON, as a model writes them in its notation.
#pragma once

#include <string>
#include <string_view>

#include "tool_format.hpp"

namespace backplane {

// Reads one object in any notation but `members`. JSON is passed on as it is.
class ObjectReader {
public:
    ObjectReader(ToolFormat::Notation notation, std::string_view quote)
        : notation_(notation), quote_(quote) {}

    // Moves what it can from the start of `text` to the end of `json`. Returns whether the object
    // has ended. The first text must begin with its bracket.
    bool read(std::string_view &text, std::string &json);

private:
    bool read_json(std::string_view &text, std::string &json);
    bool read_other(std::string_view &text, std::string &json);
    bool open_string(std::string_view &text);
    bool read_bare_string(std::string_view &text, std::string &json);
    bool read_python_string(std::string_view &text, std::string &json);
    void follow(char punctuation);

    ToolFormat::Notation notation_;
    std::string quote_;    // that ends a string
    std::string brackets_; // that are open
    bool is_in_string_ = false;
    bool is_escaped_ = false;
    bool expects_bare_key_ = false;
};

// Takes the JSON of an object with one string, and gives the text of that string.
class CustomInputReader {
public:
    std::string push(std::string_view json);

private:
    std::string held_;
    int quotes_ = 0; // that have passed; the third opens the string
};

// Returns the text as it stands between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

} // namespace backplane
