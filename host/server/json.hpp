// JSON as it comes in and goes out.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace backplane::server {

// The members of an object in the order in which they came, which decides how a model writes what a
// schema describes. The library's own ordered kind takes quadratic time to parse.
template <class Key, class Value, class... Unused>
struct Members : std::vector<std::pair<Key, Value>> {
    using key_type = Key;
    using mapped_type = Value;
    using key_compare = std::equal_to<>;
    using std::vector<std::pair<Key, Value>>::vector;

    // Only the parser calls this. It does not search, so a key that comes twice is kept twice.
    Value &operator[](const Key &key) { return this->emplace_back(key, nullptr).second; }

    // Of the members that have this key, the last counts.
    auto find(std::string_view key) {
        const auto last = std::find_if(this->rbegin(), this->rend(),
                                       [&](const auto &member) { return member.first == key; });
        return last == this->rend() ? this->end() : std::prev(last.base());
    }

    auto emplace(Key key, Value value) {
        if (const auto found = find(key); found != this->end()) {
            return std::pair(found, false);
        }
        this->emplace_back(std::move(key), std::move(value));
        return std::pair(std::prev(this->end()), true);
    }
};

using Json = nlohmann::basic_json<Members>;

constexpr size_t max_values = 1 << 21; // in one body

// Throws an ApiError for text that is not JSON or is beyond the limits.
Json parse_body(std::string_view body);

// Returns the document on one line. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json &document);

// A value of a request, with its path. Reading it as what it is not throws an ApiError.
class Field {
public:
    explicit Field(const Json &value, std::string path = {})
        : value_(value), path_(std::move(path)) {}

    const Json &json() const { return value_; }
    const std::string &path() const { return path_; }

    bool boolean() const;
    const std::string &text() const;
    int64_t integer(int64_t min, int64_t max) const;
    float number(double min, double max) const;
    size_t one_of(std::initializer_list<std::string_view> names) const; // returns which it is
    std::string object_text() const;                                    // as JSON
    std::vector<int32_t> tokens(size_t vocabulary_size) const;
    std::vector<Field> elements(size_t max) const;
    void for_each_member(const std::function<void(const std::string &, Field)> &visit) const;

    // A member that is null counts as absent.
    std::optional<Field> find(std::string_view key);
    Field require(std::string_view key);
    bool flag(std::string_view key, bool fallback = false);
    std::string text_or_empty(std::string_view key);

    // These members may have any value.
    void ignore(std::initializer_list<std::string_view> keys);

    // Refuses the first member that was not looked for, unless it is null or an empty array.
    void refuse_other_members() const;

    // `problem` continues a sentence that begins with the path.
    [[noreturn]] void refuse(const std::string &problem, const std::string &code = {}) const;
    [[noreturn]] void refuse_as_unsupported() const;

private:
    void expect(bool holds, const std::string &expected) const;
    Field member(std::string_view key, const Json &value) const;

    const Json &value_;
    std::string path_;                    // "messages[2].content"; empty for the body
    std::vector<std::string> looked_for_; // only of the members that exist
};

} // namespace backplane::server
