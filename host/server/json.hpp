// JSON as it comes in and goes out. Only source files include this.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace backplane::server {

// This is not the ordered kind, which would search its keys one by one.
using Json = nlohmann::json;

constexpr size_t max_values = 1 << 21; // in one body

// Throws an ApiError for text that is not JSON or is beyond the limits.
Json parse_body(const std::string &body);

// Returns the document on one line. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json &document);

// A value of a request, with its path. Reading it as what it is not throws an ApiError.
class Field {
public:
    explicit Field(const Json &value, std::string path = {})
        : value_(value), path_(std::move(path)) {}

    const Json &json() const { return value_; }

    bool boolean() const;
    const std::string &text() const;
    int64_t integer(int64_t min, int64_t max) const;
    float number(double min, double max) const;
    std::vector<int32_t> tokens(size_t vocabulary_size) const;
    std::vector<Field> elements(size_t max) const;
    std::vector<std::pair<std::string, Field>> members() const;

    // A member that is null counts as absent.
    std::optional<Field> find(const std::string &key);
    Field require(const std::string &key);

    // Refuses the first member that was not looked for, unless it is null or an empty array.
    void refuse_other_members() const;

    // `problem` continues a sentence that begins with the path.
    [[noreturn]] void refuse(const std::string &problem, const std::string &code = {}) const;
    [[noreturn]] void refuse_as_unsupported() const;

private:
    void expect(bool holds, const std::string &expected) const;
    Field member(const std::string &key, const Json &value) const;

    const Json &value_;
    std::string path_; // "messages[2].content"; empty for the body
    std::set<std::string> looked_for_;
};

} // namespace backplane::server
