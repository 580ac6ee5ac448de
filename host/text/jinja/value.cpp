#include "value.hpp"

#include <algorithm>
#include <array>

#include "budget.hpp"
#include "error.hpp"

namespace backplane::jinja {
namespace {

// For the memory of a shared object and its count.
constexpr uint64_t steps_per_object = 4;

} // namespace

Value::Value(Text text) : data_(std::make_shared<const Text>(std::move(text))) {
    spend(steps_per_object);
}

Value::Value(Values items, Form form) : form_(form) {
    spend(steps_per_object + items.size());
    for (const Value &item : items) {
        hold(item);
    }
    data_ = std::make_shared<const Values>(std::move(items));
}

Value::Value(Entries entries) {
    spend(steps_per_object + 2 * entries.size());
    Entries unique;
    for (auto &[key, value] : entries) {
        hold(key);
        hold(value);
        const auto same = std::ranges::find(unique, key, &Entries::value_type::first);
        if (same == unique.end()) {
            unique.emplace_back(std::move(key), std::move(value));
        } else {
            same->second = std::move(value);
        }
    }
    data_ = std::make_shared<const Entries>(std::move(unique));
}

Value Value::undefined(std::string_view name) {
    Value value;
    value.data_ = Undefined{name};
    return value;
}

Value Value::function(Function call, const Value &captured) {
    spend(steps_per_object);
    Value value;
    value.hold(captured);
    value.data_ = std::make_shared<const Function>(std::move(call));
    return value;
}

Value Value::space(Variables &attributes) {
    spend(steps_per_object * (1 + attributes.size()));
    Value value;
    value.data_ = &attributes;
    return value;
}

Value Value::list_of(std::vector<Text> texts) {
    Values items;
    for (Text &text : texts) {
        items.emplace_back(std::move(text));
    }
    return items;
}

void Value::hold(const Value &inner) {
    depth_ = std::max(depth_, inner.depth_ + 1);
    check_nesting(depth_);
}

bool Value::is_true() const {
    switch (kind()) {
    case Kind::text:
        return !text().empty();
    case Kind::list:
        return form_ == Form::generator || !items().empty();
    case Kind::dict:
        return !entries().empty();
    default:
        return is_number() ? real() != 0 : !is_absent();
    }
}

template <class T>
const T &Value::get(std::string_view wanted) const {
    if (!std::holds_alternative<T>(data_)) {
        refuse(wanted);
    }
    return std::get<T>(data_);
}

int64_t Value::integer() const {
    return is(Kind::boolean) ? int64_t{std::get<bool>(data_)} : get<int64_t>("an integer");
}

double Value::real() const {
    return is_whole() ? static_cast<double>(integer()) : get<double>("a number");
}

const Text &Value::text() const {
    return *get<std::shared_ptr<const Text>>("a string");
}

const Values &Value::items() const {
    return *get<std::shared_ptr<const Values>>("a list");
}

const Entries &Value::entries() const {
    return *get<std::shared_ptr<const Entries>>("a dict");
}

Variables &Value::attributes() const {
    return *get<Variables *>("a namespace");
}

Value Value::operator()(const Arguments &arguments) const {
    return (*get<std::shared_ptr<const Function>>("a function"))(arguments);
}

const Value *Value::find(const Value &key) const {
    const auto entry = std::ranges::find(entries(), key, &Entries::value_type::first);
    return entry == entries().end() ? nullptr : &entry->second;
}

Value Value::sequence() const {
    if (is(Kind::list)) {
        return *this;
    }
    Values elements;
    if (is(Kind::text)) {
        const std::vector<size_t> offsets = text().character_offsets();
        for (size_t index = 1; index < offsets.size(); ++index) {
            elements.emplace_back(text().part(offsets[index - 1], offsets[index]));
        }
    } else if (is(Kind::dict)) {
        for (const auto &entry : entries()) {
            elements.push_back(entry.first);
        }
    } else if (!is(Kind::undefined)) {
        refuse("a list");
    }
    return elements;
}

std::string Value::describe() const {
    if (is(Kind::undefined) && !std::get<Undefined>(data_).name.empty()) {
        return fmt::format("the undefined '{}'", std::get<Undefined>(data_).name);
    }
    constexpr std::array names = {"an undefined value", "none",       "a boolean", "an integer",
                                  "a number",           "a string",   "a list",    "a dict",
                                  "a function",         "a namespace"};
    return names[data_.index()];
}

void Value::refuse(std::string_view wanted) const {
    throw Error("expected {}, but found {}", wanted, describe());
}

bool Value::operator==(const Value &other) const {
    spend();
    if (is_number() && other.is_number()) {
        return is_whole() && other.is_whole() ? integer() == other.integer()
                                              : real() == other.real();
    }
    if (kind() != other.kind()) {
        return false;
    }
    switch (kind()) {
    case Kind::text:
        spend(std::min(text().size(), other.text().size()) / bytes_per_step);
        return text().bytes() == other.text().bytes();
    case Kind::list:
        return form_ == other.form_ && items() == other.items();
    case Kind::dict:
        return entries().size() == other.entries().size() &&
               std::ranges::all_of(entries(), [&](const auto &entry) {
                   const Value *counterpart = other.find(entry.first);
                   return counterpart && *counterpart == entry.second;
               });
    case Kind::space:
        return &attributes() == &other.attributes();
    default:
        return is_absent();
    }
}

bool Value::operator<(const Value &other) const {
    spend();
    if (is_number() && other.is_number()) {
        return is_whole() && other.is_whole() ? integer() < other.integer() : real() < other.real();
    }
    if (is(Kind::text) && other.is(Kind::text)) {
        spend(std::min(text().size(), other.text().size()) / bytes_per_step);
        return text().bytes() < other.text().bytes();
    }
    if (is(Kind::list) && other.is(Kind::list)) {
        const auto [left, right] = std::ranges::mismatch(items(), other.items());
        return right != other.items().end() && (left == items().end() || *left < *right);
    }
    throw Error("{} and {} have no order", describe(), other.describe());
}

} // namespace backplane::jinja
