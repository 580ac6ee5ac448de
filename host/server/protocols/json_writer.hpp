// Writes JSON straight into a reply, since building a document for each token would cost too much.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <fmt/format.h>

namespace backplane::server {

// Text that is JSON already.
struct RawJson {
    std::string_view text;
};

// Keys are written as they are, so they must need no escapes. Bytes of a value that are not UTF-8
// become U+FFFD.
class JsonWriter {
public:
    explicit JsonWriter(std::string &out) : out_(out) {}

    JsonWriter &object() { return begin('{', '}'); }
    JsonWriter &array() { return begin('[', ']'); }
    JsonWriter &object(std::string_view key) { return name(key).object(); }
    JsonWriter &array(std::string_view key) { return name(key).array(); }

    // Ends the innermost object or array.
    JsonWriter &end() {
        out_ += closers_.back();
        closers_.pop_back();
        needs_comma_ = true;
        return *this;
    }

    void end_all() {
        out_.append(closers_.rbegin(), closers_.rend());
        closers_.clear();
    }

    JsonWriter &member(std::string_view key, const auto &content) {
        return name(key).value(content);
    }

    // Writes null for an empty text.
    JsonWriter &member_or_null(std::string_view key, std::string_view text) {
        return text.empty() ? member(key, nullptr) : member(key, text);
    }

    // Begins a member whose key may be any text.
    JsonWriter &any_key(std::string_view key) {
        value(key);
        out_ += ':';
        needs_comma_ = false;
        return *this;
    }

    JsonWriter &value(RawJson json) {
        separate();
        out_ += json.text;
        return *this;
    }

    JsonWriter &value(std::string_view text);
    JsonWriter &value(const char *text) { return value(std::string_view(text)); }
    JsonWriter &value(std::nullptr_t) { return value(RawJson{"null"}); }

    // A number must be finite.
    template <class Number>
        requires std::is_arithmetic_v<Number>
    JsonWriter &value(Number number) {
        return value(RawJson{fmt::to_string(number)});
    }

private:
    void separate() {
        if (std::exchange(needs_comma_, true)) {
            out_ += ',';
        }
    }

    JsonWriter &name(std::string_view key) {
        separate();
        out_.append(1, '"').append(key).append("\":");
        needs_comma_ = false;
        return *this;
    }

    JsonWriter &begin(char opener, char closer) {
        separate();
        out_ += opener;
        closers_ += closer;
        needs_comma_ = false;
        return *this;
    }

    std::string &out_;
    std::string closers_; // of the objects and arrays that are open, the outermost first
    bool needs_comma_ = false;
};

} // namespace backplane::server
