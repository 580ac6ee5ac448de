// Sets of JSON values, with the union, intersection and difference that a schema's keywords need.
//
// All three are exact. The sets of members and elements are worked out only when they are asked
// for, which lets a schema refer to itself.
#pragma once

#include <deque>
#include <functional>

#include "json_document.hpp"
#include "json_numbers.hpp"

namespace backplane::grammar {

using ValueSet = uint32_t;
constexpr ValueSet any_value = 0;
constexpr ValueSet no_value = 1;

struct ArrayForm {
    // At least one element from the index `from` on is in the set.
    struct Witness {
        uint32_t from;
        ValueSet value;
    };

    ValueSet at(size_t index) const { return index < prefix.size() ? prefix[index] : rest; }

    std::vector<ValueSet> prefix;
    ValueSet rest = any_value;
    uint32_t min = 0;
    uint32_t max = unbounded;
    std::vector<Witness> witnesses;
    const JsonValue *unique_items = nullptr; // the keyword, if the form depends on one
};

struct ObjectForm {
    struct Member {
        std::string_view name;
        ValueSet value = any_value;
        bool is_required = false;
        bool is_listed = false; // under `properties`, which gives it its place in the order
    };

    struct Pattern {
        Regex keys;
        ValueSet value;
    };

    const Member *find(std::string_view name) const;

    std::vector<Member> members;

    // The value of each other key is in the sets of all the patterns that match the key.
    std::vector<Pattern> patterns;

    // For each list, some member matches one of its patterns in both key and value.
    std::vector<std::vector<Pattern>> witnesses;

    uint32_t min = 0;
    uint32_t max = unbounded;
};

struct Values {
    enum Literal : uint8_t { null = 1, false_value = 2, true_value = 4 };

    bool is_empty() const {
        return literals == 0 && numbers == nothing && strings == nothing && arrays.empty() &&
               objects.empty();
    }

    uint8_t literals = 0;
    Regex numbers = nothing;
    Regex strings = nothing; // without their quotes
    std::vector<ArrayForm> arrays;
    std::vector<ObjectForm> objects;
};

class ValueSets {
public:
    ValueSets(Spelling &spelling, JsonNumbers &numbers);

    Spelling &spelling() const { return spelling_; }
    JsonNumbers &numbers() const { return numbers_; }

    // Returns a set whose values `compute` gives when they are first needed.
    ValueSet deferred(std::function<Values()> compute);
    ValueSet both(ValueSet a, ValueSet b);
    ValueSet opposite(ValueSet set);

    // The result lasts as long as this object.
    const Values &values(ValueSet set);

    // It looks only a few levels deep, and so may miss that a set is empty.
    bool is_surely_empty(ValueSet set);

    // The listed members of `a` come before those of `b`.
    Values intersect(const Values &a, const Values &b);
    Values subtract(Values a, const Values &b);
    void unite(Values &a, Values b);
    Regex intersect_strings(Regex a, Regex b);

    // Returns the member of that name, after adding it if the form did not name it.
    ObjectForm::Member &member(ObjectForm &form, std::string_view name);
    ValueSet value_of_other_key(const ObjectForm &form, std::string_view name);
    Regex names_of(const ObjectForm &form);
    void restrict(ObjectForm &form, ObjectForm::Pattern pattern); // also for named members

private:
    struct Term {
        std::function<Values()> compute;
        std::vector<ValueSet> operands;   // of an intersection
        std::optional<ValueSet> opposite; // once it was asked for
        bool is_negation = false;
        bool is_being_computed = false;
        bool is_undecided = false; // is_surely_empty() met a cycle
        std::optional<Values> values;
    };

    ValueSet add(Term term);
    Values compute(const Term &term);
    template <class Form>
    void keep(std::vector<Form> &forms, Form form);
    std::optional<ArrayForm> intersect(const ArrayForm &a, const ArrayForm &b);
    std::optional<ObjectForm> intersect(const ObjectForm &a, const ObjectForm &b);
    void subtract(ArrayForm a, const ArrayForm &b, std::vector<ArrayForm> &pieces);
    void subtract(ObjectForm a, const ObjectForm &b, std::vector<ObjectForm> &pieces);
    template <class Form>
    void subtract_counts(Form &a, const Form &b, std::vector<Form> &pieces);

    Spelling &spelling_;
    JsonNumbers &numbers_;
    RegexPool &pool_;
    Budget &budget_;
    std::deque<Term> terms_;
    std::map<std::vector<ValueSet>, ValueSet> intersections_;
    size_t depth_ = 0;       // of values()
    size_t probe_depth_ = 0; // of is_surely_empty()
};

} // namespace backplane::grammar
