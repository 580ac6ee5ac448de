#include "printing.hpp"

#include <algorithm>
#include <cmath>

#include <utf8proc.h>

#include "error.hpp"

namespace backplane::jinja {
namespace {

constexpr int32_t last_ascii = 0x7e;
constexpr int32_t last_of_basic_plane = 0xffff;

std::string real_text(double number) {
    const std::string text = fmt::format("{}", number);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// `special` and `letters` run in parallel: "\n" and "n".
std::optional<std::string> short_escape(int32_t code_point, std::string_view special,
                                        std::string_view letters) {
    const size_t index =
        code_point <= last_ascii ? special.find(static_cast<char>(code_point)) : Text::npos;
    return index == Text::npos ? std::nullopt : std::optional(std::string{'\\', letters[index]});
}

bool is_printable(int32_t code_point) {
    const char category = utf8proc_category_string(code_point)[0];
    return code_point == ' ' || (category != 'C' && category != 'Z');
}

void write_python_string(const Text &text, Text &out) {
    const bool prefers_double =
        find(text.bytes(), "'") != Text::npos && find(text.bytes(), "\"") == Text::npos;
    const std::string quote = prefers_double ? "\"" : "'";
    const std::string special = "\n\r\t\\" + quote;
    const std::string letters = "nrt\\" + quote;
    const auto escape = [&](int32_t code) -> std::optional<std::string> {
        if (auto escaped = short_escape(code, special, letters); escaped || is_printable(code)) {
            return escaped;
        }
        if (code > last_of_basic_plane) {
            return fmt::format("\\U{:08x}", code);
        }
        return code > UINT8_MAX ? fmt::format("\\u{:04x}", code) : fmt::format("\\x{:02x}", code);
    };
    out.append(quote).append(text.changed(escape)).append(quote);
}

void write_python(const Value &value, Text &out);

void write_python_list(const Value &list, Text &out) {
    if (list.form() == Value::Form::generator) {
        throw Error("a generator cannot be printed; pass it through the filter 'list'");
    }
    const bool is_tuple = list.form() == Value::Form::tuple;
    out.append(is_tuple ? "(" : "[");
    for (const Value &item : list.items()) {
        write_python(item, out.append(&item == list.items().data() ? "" : ", "));
    }
    out.append(is_tuple && list.items().size() == 1 ? "," : "").append(is_tuple ? ")" : "]");
}

void write_python(const Value &value, Text &out) {
    switch (value.kind()) {
    case Kind::undefined:
        out.append("Undefined");
        break;
    case Kind::none:
        out.append("None");
        break;
    case Kind::boolean:
        out.append(value.is_true() ? "True" : "False");
        break;
    case Kind::integer:
        out.append(std::to_string(value.integer()));
        break;
    case Kind::real:
        out.append(real_text(value.real()));
        break;
    case Kind::text:
        write_python_string(value.text(), out);
        break;
    case Kind::list:
        write_python_list(value, out);
        break;
    case Kind::dict:
        out.append("{");
        for (const auto &entry : value.entries()) {
            write_python(entry.first, out.append(&entry == value.entries().data() ? "" : ", "));
            write_python(entry.second, out.append(": "));
        }
        out.append("}");
        break;
    default:
        value.refuse("something to print");
    }
}

class JsonWriter {
public:
    JsonWriter(const JsonStyle &style, Text &out) : style_(style), out_(out) {}

    void write(const Value &value) {
        if (value.is(Kind::text)) {
            write_string(value.text());
        } else if (value.is(Kind::dict)) {
            write_dict(value.entries());
        } else if (value.is(Kind::list) && value.form() != Value::Form::generator) {
            write_members("[", "]", value.items(), [&](const Value &item) { write(item); });
        } else {
            out_.append(scalar(value));
        }
    }

private:
    static std::string scalar(const Value &value) {
        if (value.is(Kind::none)) {
            return "null";
        }
        if (value.is(Kind::boolean)) {
            return value.is_true() ? "true" : "false";
        }
        if (!value.is_number()) {
            value.refuse("something that JSON can hold");
        }
        if (const double number = value.real(); !std::isfinite(number)) {
            return std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity";
        }
        return std::string(to_text(value).bytes());
    }

    void write_string(const Text &text) {
        const auto escape = [&](int32_t code) -> std::optional<std::string> {
            const bool is_kept = code >= ' ' && (code <= last_ascii || !style_.ascii_only);
            if (auto escaped = short_escape(code, "\n\r\t\b\f\\\"", "nrtbf\\\"");
                escaped || is_kept) {
                return escaped;
            }
            if (code <= last_of_basic_plane) {
                return fmt::format("\\u{:04x}", code);
            }
            const int32_t beyond = code - last_of_basic_plane - 1; // as a surrogate pair
            return fmt::format("\\u{:04x}\\u{:04x}", 0xd800 + (beyond >> 10),
                               0xdc00 + (beyond & 0x3ff));
        };
        out_.append("\"").append(text.changed(escape)).append("\"");
    }

    void write_dict(Entries entries) {
        if (style_.sorts_keys) {
            std::ranges::stable_sort(entries, std::less(), &Entries::value_type::first);
        }
        write_members("{", "}", entries, [&](const auto &entry) {
            const auto &[key, value] = entry;
            write_string(key.is(Kind::text) ? key.text() : Text(scalar(key)));
            out_.append(style_.key_separator);
            write(value);
        });
    }

    void write_members(std::string_view opening, std::string_view closing, const auto &members,
                       const auto &write_member) {
        out_.append(opening);
        for (const auto &member : members) {
            if (&member != members.data()) {
                out_.append(style_.item_separator);
            }
            ++level_;
            start_line();
            write_member(member);
            --level_;
        }
        if (!members.empty()) {
            start_line();
        }
        out_.append(closing);
    }

    void start_line() {
        if (style_.indent) {
            out_.append("\n");
            for (size_t level = 0; level < level_; ++level) {
                out_.append(*style_.indent);
            }
        }
    }

    const JsonStyle &style_;
    Text &out_;
    size_t level_ = 0;
};

} // namespace

void print(const Value &value, Text &out) {
    if (value.is(Kind::text)) {
        out.append(value.text());
    } else if (!value.is(Kind::undefined)) {
        write_python(value, out);
    }
}

Text to_text(const Value &value) {
    Text text;
    print(value, text);
    return text;
}

Text to_json(const Value &value, const JsonStyle &style) {
    Text text;
    JsonWriter(style, text).write(value);
    return text;
}

} // namespace backplane::jinja
