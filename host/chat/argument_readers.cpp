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

std::string json_constant(std::string_view word) {
    const auto constant =
        std::ranges::find(Parameter::constants, word, &Parameter::Constant::python);
    return std::string(constant == std::end(Parameter::constants) ? word : constant->json);
}

std::string json_punctuation(char punctuation) {
    switch (punctuation) {
    case '(':
        return "{";
    case ')':
        return "}";
    case '=':
    case ':':
        return ": ";
    case ',':
        return ", ";
    default:
        return {punctuation};
    }
}

} // namespace

bool ObjectReader::read(std::string_view &text, std::string &json) {
    return notation_ == ToolFormat::Notation::json ? read_json(text, json) : read_other(text, json);
}

void ObjectReader::follow(char punctuation) {
    if (punctuation == '{' || punctuation == '[' || punctuation == '(') {
        brackets_ += punctuation;
    } else if (punctuation == '}' || punctuation == ']' || punctuation == ')') {
        brackets_.pop_back();
    }
    const char with_bare_keys = notation_ == ToolFormat::Notation::quoted ? '{' : '(';
    expects_bare_key_ = brackets_.ends_with(with_bare_keys) &&
                        (punctuation == with_bare_keys || punctuation == ',');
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

bool ObjectReader::read_other(std::string_view &text, std::string &json) {
    const bool is_python = notation_ == ToolFormat::Notation::keywords;
    while (true) {
        if (is_in_string_) {
            if (!(is_python ? read_python_string(text, json) : read_bare_string(text, json))) {
                return false;
            }
            text.remove_prefix(quote_.size());
            json += '"';
        }
        text.remove_prefix(leading_spaces(text));
        if ((is_in_string_ = open_string(text))) {
            json += '"';
            continue;
        }
        const bool is_key = expects_bare_key_ && !text.starts_with(is_python ? ')' : '}');
        const size_t end = text.find_first_of(is_key ? (is_python ? "=" : ":") : "{}[](),:");
        if (end == std::string_view::npos) {
            return false;
        }
        const std::string_view word = without_trailing_spaces(text.substr(0, end));
        const char punctuation = text[end];
        text.remove_prefix(end + 1);
        json += is_key && !word.empty() ? json_string(word) : json_constant(word);
        json += json_punctuation(punctuation);
        follow(punctuation);
        if (brackets_.empty()) {
            return true;
        }
    }
}

bool ObjectReader::open_string(std::string_view &text) {
    if (notation_ == ToolFormat::Notation::keywords) {
        quote_ = text.starts_with('\'') ? "'" : "\"";
    }
    const bool opens = text.starts_with(quote_);
    text.remove_prefix(opens ? quote_.size() : 0);
    return opens;
}

// These two return whether they have reached the closing quote.
bool ObjectReader::read_bare_string(std::string_view &text, std::string &json) {
    const size_t end = possible_start(text, quote_);
    json += json_escaped(text.substr(0, end));
    text.remove_prefix(end);
    return text.starts_with(quote_);
}

bool ObjectReader::read_python_string(std::string_view &text, std::string &json) {
    while (true) {
        const std::string_view plain = text.substr(0, text.find_first_of(quote_ + '\\'));
        json += json_escaped(plain);
        text.remove_prefix(plain.size());
        if (!text.starts_with('\\') || text.size() < 2) {
            return text.starts_with(quote_);
        }
        json += text[1] == '\'' ? "'" : text.substr(0, 2); // The other escapes are JSON's too.
        text.remove_prefix(2);
    }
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
