// Holds a model's keys and values, with the types and in the order that a GGUF file gives them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "string_list.hpp"

namespace backplane {

// The numbers are GGUF's.
enum class ValueType : uint32_t {
    u8,
    i8,
    u16,
    i16,
    u32,
    i32,
    f32,
    boolean,
    string,
    array,
    u64,
    i64,
    f64,
};

// Returns the bytes of one element, or 0 for the types whose size varies.
size_t element_bytes(ValueType type);

// Holds one element, widened without loss.
using Element = std::variant<uint64_t, int64_t, double, bool, std::string_view>;

// Holds an array, or a single value, which is stored as an array of one.
struct Value {
    ValueType type = ValueType::u8; // of the elements, so never `array`
    bool is_array = false;
    std::vector<std::byte> numbers; // packed as in the file, unless the type is `string`
    StringList strings;

    static Value of(uint32_t number);
    static Value of(float number);
    static Value of(bool flag);
    static Value of(std::string_view text);
    static Value of(const char *text) { return of(std::string_view(text)); }
    static Value of(const std::vector<int32_t> &array);
    static Value of(const std::vector<float> &array);
    static Value of(StringList array);

    size_t size() const;
    Element operator[](size_t index) const;
    std::string type_name() const; // "u32", "string[32000]"

    bool operator==(const Value &) const = default;
};

// T is uint32_t, uint64_t, int32_t, float, bool or std::string. Integers of any width convert to
// one another and to float. A value of another kind, or one that T cannot hold, is an error that
// names the key.
class Metadata {
public:
    struct Entry {
        std::string key;
        Value value;
    };

    template <class T>
    std::optional<T> find(std::string_view key) const;
    template <class T>
    T get(std::string_view key) const; // a missing key is an error too

    template <class T>
    std::optional<std::vector<T>> find_array(std::string_view key) const;
    const StringList &get_strings(std::string_view key) const; // without a copy

    const Value *find_value(std::string_view key) const;
    bool contains(std::string_view key) const { return find_value(key) != nullptr; }
    const std::vector<Entry> &entries() const { return entries_; }

    // A key that is already there keeps its place.
    void set(std::string_view key, Value value);
    template <class T>
    void set(std::string_view key, T value) {
        set(key, Value::of(std::move(value)));
    }
    void erase(std::string_view key); // if it is there

private:
    std::vector<Entry> entries_;
    std::map<std::string, size_t, std::less<>> positions_;
};

} // namespace backplane
