#include "argument_readers.hpp"

#include <nlohmann/json.hpp>

#include "partial_match.hpp"
#include "tool_parameters.hpp"

namespace backplane {
namespace {

// Returns the length of the escape that the text begins with, as far as that can be told yet. The
// two halves of a surrogate pair count as one.
size_t escape_length(std::string_view text) {
    if (!text.starts_with("\\u")) {
        return 2;
    }
    const bool is_pair =
        text.size() > 3 && (text[2] == 'd' || text[2] == 'D') &&
        std::string_view("89abAB").find(text[3]) != std::string_view::npos &&
        std::string_view("\\u").starts_with(text.substr(std::min<size_t>(6, text.size()), 2));
    return is_pair ? 12 : 6;
}

} // namespace

bool ObjectReader::read(std::string_view &text, std::string &json) {
    return quote_.empty() ? read_json(text, json) : read_quoted(text, json);
}

void ObjectReader::follow(char punctuation) {
    if (punctuation == '{' || punctuation == '[') {
        brackets_ += punctuation;
    } else if (punctuation == '}' || punctuation == ']') {
        brackets_.pop_back();
    }
    expects_key_ = (punctuation == '{' || punctuation == ',') && brackets_.back() == '{';
}

bool ObjectReader::read_json(std::string_view &text, std::string &json) {
    while (!text.empty()) {
        const char byte = text.front();
        text.remove_prefix(1);
        json += byte;
        if (is_in_string_) {
            is_in_string_ = is_escaped_ || byte != '"';
            is_escaped_ = !is_escaped_ && byte == '\\';
        } else {
            is_in_string_ = byte == '"';
            follow(byte);
            if (brackets_.empty()) {
                return true;
            }
        }
    }
    return false;
}

bool ObjectReader::read_quoted(std::string_view &text, std::string &json) {
    while (!is_in_string_ || read_string(text, json)) {
        text.remove_prefix(leading_spaces(text));
        if (text.starts_with(quote_)) {
            text.remove_prefix(quote_.size());
            json += '"';
            is_in_string_ = true;
            continue;
        }
        const bool is_key = expects_key_ && !text.starts_with('}');
        const size_t end = text.find_first_of(is_key ? ":" : "{}[],");
        if (end == std::string_view::npos) {
            return false;
        }
        const std::string_view word = without_trailing_spaces(text.substr(0, end));
        if (is_key && !word.empty()) {
            json += json_string(word);
        } else {
            json += word == "None" ? "null" : word;
        }
        const char punctuation = text[end];
        text.remove_prefix(end + 1);
        json += punctuation;
        json += punctuation == ':' || punctuation == ',' ? " " : "";
        follow(punctuation);
        if (brackets_.empty()) {
            return true;
        }
    }
    return false;
}

// Returns whether the string has ended.
bool ObjectReader::read_string(std::string_view &text, std::string &json) {
    const size_t end = possible_start(text, quote_);
    json += json_escaped(text.substr(0, end));
    text.remove_prefix(end);
    if (text.starts_with(quote_)) {
        text.remove_prefix(quote_.size());
        json += '"';
        is_in_string_ = false;
    }
    return !is_in_string_;
}

std::string CustomInputReader::push(std::string_view json) {
    held_ += json;
    std::string text;
    std::string_view rest = held_;
    while (!rest.empty()) {
        size_t length = 1;
        if (rest.front() == '"') {
            ++quotes_;
        } else if (quotes_ == 3 && rest.front() != '\\') {
            text += rest.front();
        } else if (quotes_ == 3) {
            length = escape_length(rest);
            if (length > rest.size()) {
                break;
            }
            const auto character = nlohmann::json::parse(
                '"' + std::string(rest.substr(0, length)) + '"', nullptr, false);
            text += character.is_string() ? character.get<std::string>() : "\uFFFD";
        }
        rest.remove_prefix(length);
    }
    held_ = std::string(rest);
    return text;
}

std::string json_escaped(std::string_view text) {
    const std::string quoted = json_string(text);
    return quoted.substr(1, quoted.size() - 2);
}

} // namespace backplane
