// The values of a template, which behave as Python's do. Only a namespace can change.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text.hpp"

namespace backplane::jinja {

class Value;
struct Arguments;

using Values = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>; // in the order of insertion
using Variables = std::map<std::string, Value, std::less<>>;
using Function = std::function<Value(const Arguments &)>;

// Copies share what they hold.
class Value {
public:
    // In the order of the alternatives below.
    enum class Kind { undefined, none, boolean, integer, real, text, list, dict, function, space };

    // All of these are of the kind `list`. A generator is what map and select give.
    enum class Form : uint8_t { list, tuple, generator };

    Value() = default;
    Value(std::nullptr_t) : data_(nullptr) {}
    template <std::integral Number>
    Value(Number number) {
        using Stored = std::conditional_t<std::same_as<Number, bool>, bool, int64_t>;
        data_ = static_cast<Stored>(number);
    }
    Value(double number) : data_(number) {}
    Value(Text text);
    Value(Values items, Form form = Form::list);
    Value(Entries entries); // of equal keys, the first keeps its place and the last gives the value

    // `name` outlives the value.
    static Value undefined(std::string_view name);
    // `captured` is the deepest value that the function holds.
    static Value function(Function call, const Value &captured = nullptr);
    // Namespaces can form cycles, so they belong to the evaluator.
    static Value space(Variables &attributes);
    static Value list_of(std::vector<Text> texts);

    Kind kind() const { return static_cast<Kind>(data_.index()); }
    bool is(Kind wanted) const { return kind() == wanted; }
    bool is_absent() const { return is(Kind::undefined) || is(Kind::none); }
    bool is_whole() const { return is(Kind::boolean) || is(Kind::integer); }
    bool is_number() const { return is_whole() || is(Kind::real); }
    bool is_true() const;
    Form form() const { return form_; }

    // These throw for a value of another kind, though numbers widen.
    int64_t integer() const;
    double real() const;
    const Text &text() const;
    const Values &items() const;
    const Entries &entries() const;
    Variables &attributes() const;
    Value operator()(const Arguments &arguments) const;

    int64_t integer_or(int64_t fallback) const { return is_absent() ? fallback : integer(); }
    const Value *find(const Value &key) const; // in a dict

    // The list that a `for` goes through: items, characters or keys.
    Value sequence() const;

    std::string describe() const; // "a string", "the undefined 'tools'"
    [[noreturn]] void refuse(std::string_view wanted) const;

    bool operator==(const Value &other) const;
    bool operator<(const Value &other) const;

private:
    struct Undefined {
        std::string_view name;
    };

    template <class T>
    const T &get(std::string_view wanted) const;
    void hold(const Value &inner);

    std::variant<Undefined, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const Text>,
                 std::shared_ptr<const Values>, std::shared_ptr<const Entries>,
                 std::shared_ptr<const Function>, Variables *>
        data_;
    Form form_ = Form::list;
    uint32_t depth_ = 0; // limited, because destructors and comparisons recurse
};

using Kind = Value::Kind;

} // namespace backplane::jinja
