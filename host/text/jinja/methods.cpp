// The methods of Python's str and dict. Those that change their object are forbidden in the sandbox
// that transformers renders in, so no template needs them.
#include <algorithm>
#include <charconv>

#include <utf8proc.h>

#include "budget.hpp"
#include "builtins.hpp"
#include "error.hpp"
#include "printing.hpp"

namespace backplane::jinja {
namespace {

template <Side side>
Value strip_method(const Value &self, const Arguments &arguments) {
    const auto [characters] = arguments.bind("chars");
    return characters.is_absent() ? strip(self.text(), side)
                                  : strip(self.text(), side, characters.text().bytes());
}

template <Side side>
Value has_affix(const Value &self, const Arguments &arguments) {
    const auto [wanted] = arguments.bind("affix");
    const std::string_view text = self.text().bytes();
    const auto matches = [&](const Value &affix) {
        const std::string_view part = affix.text().bytes();
        spend_on_bytes(part.size());
        return side == Side::left ? text.starts_with(part) : text.ends_with(part);
    };
    return wanted.is(Kind::list) ? std::ranges::any_of(wanted.items(), matches) : matches(wanted);
}

template <Side side>
Value remove_affix(const Value &self, const Arguments &arguments) {
    if (!has_affix<side>(self, arguments).is_true()) {
        return self;
    }
    const Text &text = self.text();
    const size_t length = arguments.bind("affix")[0].text().size();
    return side == Side::left ? text.part(length) : text.part(0, text.size() - length);
}

template <Text (*change)(const Text &)>
Value change_case(const Value &self, const Arguments &arguments) {
    arguments.bind();
    return change(self.text());
}

Text sentence_case(const Text &text) {
    return capitalize(text, [](int32_t) { return false; });
}

Text title_case(const Text &text) {
    return capitalize(text, [](int32_t code_point) {
        return utf8proc_islower(code_point) == 0 && utf8proc_isupper(code_point) == 0;
    });
}

Value split_method(const Value &self, const Arguments &arguments) {
    const auto [separator, limit] = arguments.bind("sep", "maxsplit");
    return Value::list_of(separator.is_absent()
                              ? split_at_spaces(self.text(), limit.integer_or(-1))
                              : split(self.text(), separator.text().bytes(), limit.integer_or(-1)));
}

Value splitlines(const Value &self, const Arguments &arguments) {
    arguments.bind();
    return Value::list_of(split_lines(self.text()));
}

Value replace(const Value &self, const Arguments &arguments) {
    const auto [from, to, limit] = arguments.bind("old", "new", "count");
    return join(split(self.text(), from.text().bytes(), limit.integer_or(-1)), to.text());
}

Value count(const Value &self, const Arguments &arguments) {
    const auto [part] = arguments.bind("sub");
    return split(self.text(), part.text().bytes()).size() - 1;
}

Value find_position(const Value &self, const Arguments &arguments) {
    const auto [part] = arguments.bind("sub");
    const size_t found = find(self.text().bytes(), part.text().bytes());
    if (found == Text::npos) {
        return -1;
    }
    return self.text().part(0, found).character_offsets().size() - 1;
}

Value join_method(const Value &self, const Arguments &arguments) {
    const Value sequence = arguments.bind("iterable")[0].sequence();
    std::vector<Text> parts;
    for (const Value &part : sequence.items()) {
        parts.push_back(part.text().part(0));
    }
    return join(parts, self.text());
}

// The argument for {}, {0} or {name}.
const Value &format_argument(std::string_view field, const Arguments &arguments, size_t &next) {
    size_t index = field.empty() ? next++ : SIZE_MAX;
    const char *end = field.data() + field.size();
    if (std::from_chars(field.data(), end, index).ptr == end &&
        index < arguments.positional.size()) {
        return arguments.positional[index];
    }
    for (const auto &[name, value] : arguments.named) {
        spend();
        if (name == field) {
            return value;
        }
    }
    throw Error("a field of the format has no argument, or options, which are not supported");
}

Value format(const Value &self, const Arguments &arguments) {
    const Text &pattern = self.text();
    const std::string_view bytes = pattern.bytes();
    Text result;
    size_t next_argument = 0;
    for (size_t start = 0; start < bytes.size();) {
        const size_t brace = bytes.find_first_of("{}", start);
        result.append(pattern, start, brace);
        if (brace == Text::npos) {
            break;
        }
        if (bytes.substr(brace + 1).starts_with(bytes[brace])) {
            result.append(pattern, brace, brace + 1);
            start = brace + 2;
            continue;
        }
        const size_t closing = bytes.find('}', brace + 1);
        if (bytes[brace] == '}' || closing == Text::npos) {
            throw Error("the format has a single '{}'", bytes[brace]);
        }
        const std::string_view field = bytes.substr(brace + 1, closing - brace - 1);
        spend_on_bytes(field.size());
        print(format_argument(field, arguments, next_argument), result);
        start = closing + 1;
    }
    return result;
}

Value get(const Value &self, const Arguments &arguments) {
    const auto [key, fallback] = arguments.bind("key", "default");
    if (const Value *found = self.find(key)) {
        return *found;
    }
    return arguments.positional.size() > 1 ? fallback : nullptr;
}

Value keys(const Value &self, const Arguments &arguments) {
    arguments.bind();
    return self.sequence();
}

template <bool with_keys>
Value members(const Value &self, const Arguments &arguments) {
    arguments.bind();
    Values result;
    for (const auto &[key, value] : self.entries()) {
        result.push_back(with_keys ? Value(Values{key, value}, Value::Form::tuple) : value);
    }
    return result;
}

} // namespace

std::optional<Value> find_method(const Value &object, std::string_view name) {
    static const Builtins of_text = {
        {"capitalize", change_case<sentence_case>},
        {"count", count},
        {"endswith", has_affix<Side::right>},
        {"find", find_position},
        {"format", format},
        {"join", join_method},
        {"lower", change_case<lower>},
        {"lstrip", strip_method<Side::left>},
        {"removeprefix", remove_affix<Side::left>},
        {"removesuffix", remove_affix<Side::right>},
        {"replace", replace},
        {"rstrip", strip_method<Side::right>},
        {"split", split_method},
        {"splitlines", splitlines},
        {"startswith", has_affix<Side::left>},
        {"strip", strip_method<Side::both>},
        {"title", change_case<title_case>},
        {"upper", change_case<upper>},
    };
    static const Builtins of_dict = {
        {"get", get}, {"items", members<true>}, {"keys", keys}, {"values", members<false>}};

    if (!object.is(Kind::text) && !object.is(Kind::dict)) {
        return std::nullopt;
    }
    const Builtins &methods = object.is(Kind::text) ? of_text : of_dict;
    const auto found = methods.find(name);
    if (found == methods.end()) {
        return std::nullopt;
    }
    const auto call = [object, method = found->second](const Arguments &arguments) {
        return method(object, arguments);
    };
    return Value::function(call, object);
}

} // namespace backplane::jinja
