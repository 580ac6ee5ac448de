#include "metadata.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <stdexcept>
#include <type_traits>

#include <fmt/core.h>

namespace backplane {
namespace {

struct TypeFacts {
    std::string_view name;
    size_t bytes;
};

const TypeFacts &facts_of(ValueType type) {
    static constexpr auto table = std::to_array<TypeFacts>({
        {"u8", 1},
        {"i8", 1},
        {"u16", 2},
        {"i16", 2},
        {"u32", 4},
        {"i32", 4},
        {"f32", 4},
        {"bool", 1},
        {"string", 0},
        {"array", 0},
        {"u64", 8},
        {"i64", 8},
        {"f64", 8},
    });
    return table.at(static_cast<size_t>(type));
}

template <class Stored>
Value pack(ValueType type, bool is_array, std::span<const Stored> numbers) {
    const auto bytes = std::as_bytes(numbers);
    return {.type = type, .is_array = is_array, .numbers = {bytes.begin(), bytes.end()}};
}

template <class Stored>
Stored unpack(const Value &value, size_t index) {
    Stored number{};
    std::memcpy(&number, &value.numbers.at(index * sizeof number), sizeof number);
    return number;
}

template <class T>
constexpr std::string_view kind_name() {
    if constexpr (std::is_same_v<T, bool>) {
        return "true or false";
    } else if constexpr (std::is_integral_v<T>) {
        return "an integer";
    } else if constexpr (std::is_floating_point_v<T>) {
        return "a number";
    } else {
        return "a string";
    }
}

std::runtime_error wrong_type(std::string_view key, const Value &value, std::string_view wanted) {
    return std::runtime_error(fmt::format("the model's key {} has type {}, but must be {}", key,
                                          value.type_name(), wanted));
}

std::runtime_error missing(std::string_view key) {
    return std::runtime_error(fmt::format("the model lacks the key {}", key));
}

template <class T>
constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

template <class T, class Held>
T convert_element(std::string_view key, const Value &value, Held held) {
    const auto out_of_range = [&](auto number) {
        return std::runtime_error(
            fmt::format("the model's key {} holds {}, which is out of range", key, number));
    };

    if constexpr (is_integer<T> && is_integer<Held>) {
        if (!std::in_range<T>(held)) {
            throw out_of_range(held);
        }
        return static_cast<T>(held);
    } else if constexpr (std::is_same_v<T, float> &&
                         (is_integer<Held> || std::is_same_v<Held, double>)) {
        const auto narrowed = static_cast<float>(held);
        if (std::isnan(narrowed) || (std::isinf(narrowed) && std::isfinite(held))) {
            throw out_of_range(held);
        }
        return narrowed;
    } else if constexpr (std::is_same_v<T, Held> || (std::is_same_v<T, std::string> &&
                                                     std::is_same_v<Held, std::string_view>)) {
        return T(held);
    } else {
        throw wrong_type(key, value, kind_name<T>());
    }
}

template <class T>
T convert(std::string_view key, const Value &value, size_t index) {
    return std::visit([&](auto held) { return convert_element<T>(key, value, held); },
                      value[index]);
}

} // namespace

size_t element_bytes(ValueType type) {
    return facts_of(type).bytes;
}

Value Value::of(uint32_t number) {
    return pack<uint32_t>(ValueType::u32, false, {&number, 1});
}

Value Value::of(float number) {
    return pack<float>(ValueType::f32, false, {&number, 1});
}

Value Value::of(bool flag) {
    return pack<bool>(ValueType::boolean, false, {&flag, 1});
}

Value Value::of(std::string_view text) {
    Value value{.type = ValueType::string};
    value.strings.push_back(text);
    return value;
}

Value Value::of(const std::vector<int32_t> &array) {
    return pack<int32_t>(ValueType::i32, true, array);
}

Value Value::of(const std::vector<float> &array) {
    return pack<float>(ValueType::f32, true, array);
}

Value Value::of(StringList array) {
    return {.type = ValueType::string, .is_array = true, .strings = std::move(array)};
}

size_t Value::size() const {
    return type == ValueType::string ? strings.size() : numbers.size() / element_bytes(type);
}

Element Value::operator[](size_t index) const {
    switch (type) {
    case ValueType::u8:
        return uint64_t{unpack<uint8_t>(*this, index)};
    case ValueType::i8:
        return int64_t{unpack<int8_t>(*this, index)};
    case ValueType::u16:
        return uint64_t{unpack<uint16_t>(*this, index)};
    case ValueType::i16:
        return int64_t{unpack<int16_t>(*this, index)};
    case ValueType::u32:
        return uint64_t{unpack<uint32_t>(*this, index)};
    case ValueType::i32:
        return int64_t{unpack<int32_t>(*this, index)};
    case ValueType::u64:
        return unpack<uint64_t>(*this, index);
    case ValueType::i64:
        return unpack<int64_t>(*this, index);
    case ValueType::f32:
        return double{unpack<float>(*this, index)};
    case ValueType::f64:
        return unpack<double>(*this, index);
    case ValueType::boolean:
        return unpack<uint8_t>(*this, index) != 0;
    default:
        return strings[index];
    }
}

std::string Value::type_name() const {
    const std::string_view name = facts_of(type).name;
    return is_array ? fmt::format("{}[{}]", name, size()) : std::string(name);
}

const Value *Metadata::find_value(std::string_view key) const {
    const auto found = positions_.find(key);
    return found == positions_.end() ? nullptr : &entries_[found->second].value;
}

template <class T>
std::optional<T> Metadata::find(std::string_view key) const {
    const Value *value = find_value(key);
    if (!value) {
        return std::nullopt;
    }
    if (value->is_array) {
        throw wrong_type(key, *value, kind_name<T>());
    }
    return convert<T>(key, *value, 0);
}

template <class T>
T Metadata::get(std::string_view key) const {
    if (auto found = find<T>(key)) {
        return *std::move(found);
    }
    throw missing(key);
}

template <class T>
std::optional<std::vector<T>> Metadata::find_array(std::string_view key) const {
    const Value *value = find_value(key);
    if (!value) {
        return std::nullopt;
    }
    if (!value->is_array) {
        throw wrong_type(key, *value, "an array");
    }
    std::vector<T> array(value->size());
    for (size_t i = 0; i < array.size(); ++i) {
        array[i] = convert<T>(key, *value, i);
    }
    return array;
}

const StringList &Metadata::get_strings(std::string_view key) const {
    const Value *value = find_value(key);
    if (!value) {
        throw missing(key);
    }
    if (!value->is_array || value->type != ValueType::string) {
        throw wrong_type(key, *value, "an array of strings");
    }
    return value->strings;
}

void Metadata::set(std::string_view key, Value value) {
    const auto [position, is_new] = positions_.emplace(key, entries_.size());
    if (is_new) {
        entries_.push_back({std::string(key), std::move(value)});
    } else {
        entries_[position->second].value = std::move(value);
    }
}

void Metadata::erase(std::string_view key) {
    std::erase_if(entries_, [&](const Entry &entry) { return entry.key == key; });
    positions_.clear();
    for (const Entry &entry : entries_) {
        positions_.emplace(entry.key, positions_.size());
    }
}

#define BACKPLANE_METADATA_TYPE(T)                                                                 \
    template std::optional<T> Metadata::find<T>(std::string_view) const;                           \
    template T Metadata::get<T>(std::string_view) const;                                           \
    template std::optional<std::vector<T>> Metadata::find_array<T>(std::string_view) const

BACKPLANE_METADATA_TYPE(uint32_t);
BACKPLANE_METADATA_TYPE(uint64_t);
BACKPLANE_METADATA_TYPE(int32_t);
BACKPLANE_METADATA_TYPE(float);
BACKPLANE_METADATA_TYPE(bool);
BACKPLANE_METADATA_TYPE(std::string);

} // namespace backplane
