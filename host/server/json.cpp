#include "json.hpp"

#include <fmt/core.h>

#include "api_error.hpp"

namespace backplane::server {
namespace {

constexpr int max_depth = 32;

// What a message quotes of a request is cut to this.
constexpr size_t max_quote_bytes = 200;

// A parsed value takes many times the memory of its text, so the shape is measured first.
void check_shape(const std::string &body) {
    int depth = 0;
    size_t values = 0;
    bool in_string = false;
    for (size_t at = 0; at < body.size(); ++at) {
        const char c = body[at];
        if (c == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += c == '\\' ? 1 : 0;
        } else if (c == '[' || c == '{') {
            ++depth;
            ++values;
        } else if (c == ']' || c == '}') {
            --depth;
        } else if (c == ',') {
            ++values;
        }
        if (depth > max_depth) {
            throw ApiError(400, fmt::format("the body is nested more than {} deep", max_depth));
        }
        if (values > max_values) {
            throw ApiError(400, fmt::format("the body has more than {} values", max_values));
        }
    }
}

std::string describe(const Json &value) {
    if (value.is_structured()) {
        return fmt::format("an {}", value.type_name());
    }
    return value.is_string() ? "a string" : to_text(value);
}

bool is_within(const Json &value, int64_t min, int64_t max) {
    if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) {
        return false;
    }
    return value.is_number_integer() && value.get<int64_t>() >= min && value.get<int64_t>() <= max;
}

} // namespace

Json parse_body(const std::string &body) {
    check_shape(body);
    try {
        return Json::parse(body);
    } catch (const Json::exception &error) {
        const std::string_view text = error.what(); // "[json.exception.KIND] CAUSE"
        throw ApiError(400, fmt::format("the body is not valid JSON: {}",
                                        text.substr(text.find(' ') + 1, max_quote_bytes)));
    }
}

std::string to_text(const Json &document) {
    return document.dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool Field::boolean() const {
    expect(value_.is_boolean(), "true or false");
    return value_.get<bool>();
}

const std::string &Field::text() const {
    expect(value_.is_string(), "a string");
    return value_.get_ref<const std::string &>();
}

int64_t Field::integer(int64_t min, int64_t max) const {
    expect(is_within(value_, min, max), fmt::format("a whole number from {} to {}", min, max));
    return value_.get<int64_t>();
}

float Field::number(double min, double max) const {
    expect(value_.is_number() && value_.get<double>() >= min && value_.get<double>() <= max,
           fmt::format("a number from {} to {}", min, max));
    return value_.get<float>();
}

std::vector<int32_t> Field::tokens(size_t vocabulary_size) const {
    expect(value_.is_array(), "an array of token ids");
    const int64_t last = static_cast<int64_t>(vocabulary_size) - 1;
    std::vector<int32_t> ids;
    for (const Json &id : value_) {
        if (!is_within(id, 0, last)) {
            Field(id, fmt::format("{}[{}]", path_, ids.size()))
                .expect(false, fmt::format("a token id from 0 to {}", last));
        }
        ids.push_back(id.get<int32_t>());
    }
    return ids;
}

std::vector<Field> Field::elements(size_t max) const {
    expect(value_.is_array(), "an array");
    if (value_.size() > max) {
        refuse(fmt::format("has {} elements, and the limit is {}", value_.size(), max));
    }
    std::vector<Field> fields;
    for (const Json &element : value_) {
        fields.emplace_back(element, fmt::format("{}[{}]", path_, fields.size()));
    }
    return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
    expect(value_.is_object(), "an object");
    std::vector<std::pair<std::string, Field>> fields;
    for (const auto &[key, value] : value_.get_ref<const Json::object_t &>()) {
        if (!value.is_null()) {
            fields.emplace_back(key, member(key, value));
        }
    }
    return fields;
}

std::optional<Field> Field::find(const std::string &key) {
    expect(value_.is_object(), "an object");
    looked_for_.insert(key);
    const auto found = value_.find(key);
    if (found == value_.end() || found->is_null()) {
        return std::nullopt;
    }
    return member(key, *found);
}

Field Field::require(const std::string &key) {
    const std::optional<Field> found = find(key);
    if (!found) {
        member(key, value_).refuse("is missing", "missing_required_parameter");
    }
    return *found;
}

void Field::refuse_other_members() const {
    for (const auto &[key, value] : value_.get_ref<const Json::object_t &>()) {
        if (!looked_for_.contains(key) && !value.is_null() && value != Json::array()) {
            member(key, value).refuse_as_unsupported();
        }
    }
}

void Field::refuse(const std::string &problem, const std::string &code) const {
    const std::string subject = path_.empty() ? "the body" : fmt::format("'{}'", path_);
    throw ApiError(400, fmt::format("{} {}", subject, problem), path_, code);
}

void Field::refuse_as_unsupported() const {
    refuse("is not supported; leave it out", "unsupported_parameter");
}

void Field::expect(bool holds, const std::string &expected) const {
    if (!holds) {
        refuse(fmt::format("must be {}, not {}", expected, describe(value_)), "invalid_value");
    }
}

Field Field::member(const std::string &key, const Json &value) const {
    return Field(value, (path_.empty() ? "" : path_ + ".") + key.substr(0, max_quote_bytes));
}

} // namespace backplane::server
