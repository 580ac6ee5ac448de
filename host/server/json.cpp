#include "json.hpp"

#include <cmath>

#include <fmt/format.h>

#include "api_error.hpp"

namespace backplane::server {
namespace {

// Each level of a schema takes two levels of JSON.
constexpr size_t max_depth = 128;

// What a message quotes of a request is cut to this.
constexpr size_t max_quote_bytes = 200;

// Returns whether an integer has another value once it is parsed and written again.
bool loses_digits(std::string_view integer) {
    const Json number = Json::parse(integer, nullptr, false);
    if (!number.is_number_float()) {
        return false;
    }
    const auto significant = [](std::string text) {
        text.erase(std::min(text.find('e'), text.size()));
        std::erase(text, '.');
        return text.erase(text.find_last_not_of('0') + 1);
    };
    return significant(to_text(number)) != significant(std::string(integer));
}

// A schema reaches its grammar through the parsed document, where a long integer is only a double.
// `keys` lead to the number, and are empty for arrays.
void check_schema_number(std::string_view number, std::vector<std::string_view> keys) {
    constexpr std::string_view holders[] = {"format", "input_schema", "json_schema", "parameters",
                                            "schema"};
    constexpr std::string_view keywords[] = {
        "const",   "enum",    "exclusiveMaximum", "exclusiveMinimum",
        "maximum", "minimum", "multipleOf"};
    std::erase(keys, "");
    const auto holder = std::ranges::find_first_of(keys, holders);
    if (std::find_first_of(holder, keys.end(), std::begin(keywords), std::end(keywords)) !=
            keys.end() &&
        number.find_first_of(".eE") == std::string_view::npos && loses_digits(number)) {
        const std::string path =
            fmt::format("{:.{}}", fmt::to_string(fmt::join(keys, ".")), max_quote_bytes);
        throw ApiError(
            400,
            fmt::format("'{}' has the integer {:.60}, which neither 64 bits nor a double "
                        "can hold; round it to 15 digits, or make it a string",
                        path, number),
            path, "unsupported_value");
    }
}

// A parsed value takes many times the memory of its text, so the shape is measured first.
void check_shape(std::string_view body) {
    constexpr size_t min_long_digits = 19;
    std::vector<std::string_view> keys; // the latest of each open object or array
    size_t string_start = 0;
    size_t string_end = 0;
    size_t values = 0;
    bool in_string = false;
    for (size_t at = 0; at < body.size(); ++at) {
        const char c = body[at];
        if (c == '"') {
            in_string = !in_string;
            (in_string ? string_start : string_end) = in_string ? at + 1 : at;
        } else if (in_string) {
            at += c == '\\' ? 1 : 0;
        } else if (c == '[' || c == '{') {
            keys.emplace_back();
            ++values;
        } else if ((c == ']' || c == '}') && !keys.empty()) {
            keys.pop_back();
        } else if (c == ':' && !keys.empty()) {
            keys.back() =
                body.substr(string_start, std::min(string_end - string_start, max_quote_bytes));
        } else if (c == '-' || (c >= '0' && c <= '9')) {
            const std::string_view number =
                body.substr(at, body.find_first_not_of("0123456789+-.eE", at) - at);
            if (number.size() >= min_long_digits) {
                check_schema_number(number, keys);
            }
            at += number.size() - 1;
        } else if (c == ',') {
            ++values;
        }
        if (keys.size() > max_depth) {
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
    // Front ends with sliders write 40 as 40.0.
    const bool is_whole =
        value.is_number_integer() || (value.is_number() && std::abs(value.get<double>()) < 0x1p63 &&
                                      std::trunc(value.get<double>()) == value.get<double>());
    return is_whole && value.get<int64_t>() >= min && value.get<int64_t>() <= max;
}

} // namespace

Json parse_body(std::string_view body) {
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

size_t Field::one_of(std::initializer_list<std::string_view> names) const {
    const auto found = std::ranges::find(names, text());
    if (found == names.end()) {
        refuse(fmt::format("is '{:.40}', which is not supported; use {}", text(),
                           fmt::join(names, " or ")),
               "unsupported_value");
    }
    return found - names.begin();
}

std::string Field::object_text() const {
    expect(value_.is_object(), "an object");
    return to_text(value_);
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

void Field::for_each_member(const std::function<void(const std::string &, Field)> &visit) const {
    expect(value_.is_object(), "an object");
    for (const auto &[key, value] : value_.get_ref<const Json::object_t &>()) {
        if (!value.is_null()) {
            visit(key, member(key, value));
        }
    }
}

std::optional<Field> Field::find(std::string_view key) {
    expect(value_.is_object(), "an object");
    const auto found = value_.find(std::string(key));
    if (found == value_.end()) {
        return std::nullopt;
    }
    looked_for_.emplace_back(key);
    return found->is_null() ? std::nullopt : std::optional(member(key, *found));
}

Field Field::require(std::string_view key) {
    const std::optional<Field> found = find(key);
    if (!found) {
        member(key, value_).refuse("is missing", "missing_required_parameter");
    }
    return *found;
}

bool Field::flag(std::string_view key, bool fallback) {
    const auto field = find(key);
    return field ? field->boolean() : fallback;
}

std::string Field::text_or_empty(std::string_view key) {
    const auto field = find(key);
    return field ? field->text() : std::string();
}

void Field::ignore(std::initializer_list<std::string_view> keys) {
    for (const std::string_view key : keys) {
        find(key);
    }
}

void Field::refuse_other_members() const {
    for_each_member([&](const std::string &key, const Field &field) {
        if (std::ranges::count(looked_for_, key) == 0 && field.json() != Json::array()) {
            field.refuse_as_unsupported();
        }
    });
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

Field Field::member(std::string_view key, const Json &value) const {
    return Field(value, (path_.empty() ? "" : path_ + ".").append(key.substr(0, max_quote_bytes)));
}

} // namespace backplane::server
