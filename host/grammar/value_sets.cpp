#include "value_sets.hpp"

#include <unordered_map>
#include <utility>

namespace backplane::grammar {
namespace {

// is_surely_empty() asked for the values of a set whose computation led to it.
struct CycleInProbe {};

size_t size_of(const ArrayForm &form) {
    return form.prefix.size() + form.witnesses.size();
}

size_t size_of(const ObjectForm &form) {
    size_t size = 2 * form.members.size() + form.patterns.size();
    for (const auto &options : form.witnesses) {
        size += 4 + options.size();
    }
    return size;
}

bool is_possible(const ArrayForm &form) {
    size_t longest = std::ranges::find(form.prefix, no_value) - form.prefix.begin();
    longest = longest == form.prefix.size() && form.rest != no_value ? unbounded : longest;
    return form.min <= std::min<size_t>(form.max, longest);
}

bool is_possible(const ObjectForm &form) {
    size_t required = 0;
    for (const ObjectForm::Member &member : form.members) {
        if (member.is_required && member.value == no_value) {
            return false;
        }
        required += member.is_required;
    }
    return std::max<size_t>(form.min, required) <= form.max;
}

template <class T>
std::vector<T> concatenated(std::vector<T> a, const std::vector<T> &b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

} // namespace

const ObjectForm::Member *ObjectForm::find(std::string_view name) const {
    const auto found = std::ranges::find(members, name, &Member::name);
    return found == members.end() ? nullptr : &*found;
}

ValueSets::ValueSets(Spelling &spelling, JsonNumbers &numbers)
    : spelling_(spelling), numbers_(numbers), pool_(spelling.pool()), budget_(spelling.budget()) {
    add({.opposite = no_value,
         .values = Values{Values::null | Values::false_value | Values::true_value,
                          numbers.all(),
                          spelling.any_text(),
                          {ArrayForm()},
                          {ObjectForm()}}});
    add({.opposite = any_value, .values = Values()});
}

ValueSet ValueSets::add(Term term) {
    budget_.spend(16 + term.operands.size());
    terms_.push_back(std::move(term));
    return static_cast<ValueSet>(terms_.size() - 1);
}

ValueSet ValueSets::deferred(std::function<Values()> compute) {
    return add({std::move(compute)});
}

ValueSet ValueSets::both(ValueSet a, ValueSet b) {
    if (a == any_value || b == no_value || a == b) {
        return b;
    }
    if (b == any_value || a == no_value) {
        return a;
    }
    const auto operands_of = [&](ValueSet set) {
        return terms_[set].operands.empty() ? std::vector{set} : terms_[set].operands;
    };
    std::vector<ValueSet> operands = operands_of(a);
    for (const ValueSet operand : operands_of(b)) {
        budget_.spend(4 + operands.size() / 4);
        if (std::ranges::count(operands, terms_[operand].opposite.value_or(no_value)) > 0) {
            return no_value;
        }
        if (std::ranges::count(operands, operand) == 0) {
            operands.push_back(operand);
        }
    }
    auto known = intersections_.find(operands);
    if (known == intersections_.end()) {
        known = intersections_.emplace(operands, add({.operands = operands})).first;
    }
    return known->second;
}

ValueSet ValueSets::opposite(ValueSet set) {
    if (!terms_[set].opposite) {
        terms_[set].opposite = add({.opposite = set, .is_negation = true});
    }
    return *terms_[set].opposite;
}

Values ValueSets::compute(const Term &term) {
    if (term.compute) {
        return term.compute();
    }
    Values result = values(any_value);
    if (term.is_negation) {
        return subtract(std::move(result), values(*term.opposite));
    }
    // Differences come last, since the less there is left, the fewer pieces they make.
    for (const ValueSet operand : term.operands) {
        if (!terms_[operand].is_negation) {
            result = intersect(result, values(operand));
        }
    }
    for (const ValueSet operand : term.operands) {
        if (terms_[operand].is_negation) {
            result = subtract(std::move(result), values(*terms_[operand].opposite));
        }
    }
    return result;
}

const Values &ValueSets::values(ValueSet set) {
    Term &term = terms_[set];
    if (term.values) {
        return *term.values;
    }
    if (term.is_being_computed && probe_depth_ > 0) {
        throw CycleInProbe();
    }
    if (term.is_being_computed) {
        throw std::invalid_argument(
            "the schema refers to itself, with no object or array in between; "
            "remove the $ref that closes the circle");
    }
    const Nesting nesting(depth_);
    nesting.check();
    term.is_being_computed = true;
    try {
        term.values = compute(term);
    } catch (const CycleInProbe &) {
        term.is_being_computed = false;
        throw;
    }
    return *term.values;
}

bool ValueSets::is_surely_empty(ValueSet set) {
    constexpr size_t max_probe_depth = 5;
    Term &term = terms_[set];
    if (!term.values && (term.is_undecided || probe_depth_ == max_probe_depth)) {
        return false;
    }
    const Nesting probe(probe_depth_);
    try {
        return values(set).is_empty();
    } catch (const CycleInProbe &) {
        budget_.spend(1000);
        term.is_undecided = true;
        return false;
    }
}

template <class Form>
void ValueSets::keep(std::vector<Form> &forms, Form form) {
    budget_.spend(8 + size_of(form));
    if (!is_possible(form)) {
        return;
    }
    if (forms.size() == max_alternatives) {
        throw std::invalid_argument(
            fmt::format("the schema lets a value take more than the limit of {} forms; use fewer "
                        "conditions, or alternatives that a required constant tells apart",
                        max_alternatives));
    }
    forms.push_back(std::move(form));
}

Regex ValueSets::intersect_strings(Regex a, Regex b) {
    const Regex all = spelling_.any_text();
    return a == all ? b : b == all ? a : pool_.both(a, b);
}

ValueSet ValueSets::value_of_other_key(const ObjectForm &form, std::string_view name) {
    budget_.spend(form.patterns.size());
    ValueSet value = any_value;
    for (const ObjectForm::Pattern &pattern : form.patterns) {
        if (pattern.keys == spelling_.any_text() ||
            pool_.matches(pattern.keys, spelling_.spell(name))) {
            value = both(value, pattern.value);
        }
    }
    return value;
}

ObjectForm::Member &ValueSets::member(ObjectForm &form, std::string_view name) {
    budget_.spend(1 + form.members.size() / 16);
    if (const ObjectForm::Member *known = form.find(name)) {
        return form.members[known - form.members.data()];
    }
    form.members.push_back({name, value_of_other_key(form, name)});
    return form.members.back();
}

Regex ValueSets::names_of(const ObjectForm &form) {
    std::vector<Regex> names;
    for (const ObjectForm::Member &named : form.members) {
        names.push_back(spelling_.literal(named.name));
    }
    return pool_.choice(names);
}

void ValueSets::restrict(ObjectForm &form, ObjectForm::Pattern pattern) {
    if (pattern.keys == nothing || pattern.value == any_value) {
        return;
    }
    for (ObjectForm::Member &named : form.members) {
        if (pool_.matches(pattern.keys, spelling_.spell(named.name))) {
            named.value = both(named.value, pattern.value);
        }
    }
    form.patterns.push_back(pattern);
}

std::optional<ArrayForm> ValueSets::intersect(const ArrayForm &a, const ArrayForm &b) {
    budget_.spend(8 + size_of(a) + size_of(b));
    ArrayForm result = {{},
                        both(a.rest, b.rest),
                        std::max(a.min, b.min),
                        std::min(a.max, b.max),
                        concatenated(a.witnesses, b.witnesses),
                        a.unique_items ? a.unique_items : b.unique_items};
    const size_t prefix_size = std::max(a.prefix.size(), b.prefix.size());
    for (size_t index = 0; index <= prefix_size; ++index) {
        const ValueSet value = both(a.at(index), b.at(index));
        if (index < result.min && value != a.at(index) && value != b.at(index) &&
            is_surely_empty(value)) {
            return std::nullopt;
        }
        if (index < prefix_size) {
            result.prefix.push_back(value);
        }
    }
    return is_possible(result) ? std::optional(result) : std::nullopt;
}

std::optional<ObjectForm> ValueSets::intersect(const ObjectForm &a, const ObjectForm &b) {
    budget_.spend(8 + size_of(a) + size_of(b));
    // Each name has what `a` and what `b` says of it, or null.
    using Sides = std::pair<const ObjectForm::Member *, const ObjectForm::Member *>;
    std::unordered_map<std::string_view, Sides> sides;
    for (const ObjectForm::Member &named : a.members) {
        sides[named.name].first = &named;
    }
    for (const ObjectForm::Member &named : b.members) {
        sides[named.name].second = &named;
    }
    ObjectForm result = {{},
                         concatenated(a.patterns, b.patterns),
                         concatenated(a.witnesses, b.witnesses),
                         std::max(a.min, b.min),
                         std::min(a.max, b.max)};
    for (const auto &[form, is_listed] :
         {std::pair(&a, true), {&b, true}, {&a, false}, {&b, false}}) {
        for (const ObjectForm::Member &named : form->members) {
            const auto found = named.is_listed == is_listed ? sides.find(named.name) : sides.end();
            if (found == sides.end()) {
                continue;
            }
            const auto [in_a, in_b] = found->second;
            sides.erase(found);
            const ValueSet of_a = in_a ? in_a->value : value_of_other_key(a, named.name);
            const ValueSet of_b = in_b ? in_b->value : value_of_other_key(b, named.name);
            const ValueSet value = both(of_a, of_b);
            const bool is_required = (in_a && in_a->is_required) || (in_b && in_b->is_required);
            if (is_required &&
                (value == no_value || (of_a != of_b && in_a && in_b && is_surely_empty(value)))) {
                return std::nullopt;
            }
            result.members.push_back({named.name, value, is_required, is_listed});
        }
    }
    return is_possible(result) ? std::optional(std::move(result)) : std::nullopt;
}

Values ValueSets::intersect(const Values &a, const Values &b) {
    Values result = {static_cast<uint8_t>(a.literals & b.literals),
                     numbers_.intersect(a.numbers, b.numbers),
                     intersect_strings(a.strings, b.strings)};
    const auto intersect_all = [&](const auto &of_a, const auto &of_b, auto &forms) {
        for (const auto &from_a : of_a) {
            for (const auto &from_b : of_b) {
                if (auto form = intersect(from_a, from_b)) {
                    keep(forms, std::move(*form));
                }
            }
        }
    };
    intersect_all(a.arrays, b.arrays, result.arrays);
    intersect_all(a.objects, b.objects, result.objects);
    return result;
}

// Adds the pieces of `a` that are too short or too long for `b`, and leaves the rest in `a`.
template <class Form>
void ValueSets::subtract_counts(Form &a, const Form &b, std::vector<Form> &pieces) {
    if (a.min < b.min) {
        Form piece = a;
        piece.max = std::min(a.max, b.min - 1);
        keep(pieces, std::move(piece));
        a.min = b.min;
    }
    if (a.max > b.max) {
        Form piece = a;
        piece.min = std::max(a.min, b.max + 1);
        keep(pieces, std::move(piece));
        a.max = b.max;
    }
}

// Each piece is `a` with one of the demands of `b` broken.
void ValueSets::subtract(ArrayForm a, const ArrayForm &b, std::vector<ArrayForm> &pieces) {
    const auto add_piece = [&](uint32_t min, auto change) {
        ArrayForm piece = a;
        piece.min = std::max(a.min, min);
        change(piece);
        keep(pieces, std::move(piece));
    };
    subtract_counts(a, b, pieces);
    a.prefix.resize(std::max(a.prefix.size(), b.prefix.size()), a.rest);
    const auto prefix_size = static_cast<uint32_t>(a.prefix.size());
    for (uint32_t index = 0; index <= prefix_size; ++index) {
        const ValueSet outside = both(a.at(index), opposite(b.at(index)));
        if (is_surely_empty(outside)) {
            continue;
        }
        add_piece(index + 1, [&](ArrayForm &piece) {
            if (index < prefix_size) {
                piece.prefix[index] = outside;
            } else {
                piece.witnesses.push_back({index, opposite(b.rest)});
            }
        });
    }
    for (const ArrayForm::Witness &witness : b.witnesses) {
        add_piece(0, [&](ArrayForm &piece) {
            piece.prefix.resize(std::max(prefix_size, witness.from), a.rest);
            for (ValueSet &value : std::span(piece.prefix).subspan(witness.from)) {
                value = both(value, opposite(witness.value));
            }
            piece.rest = both(piece.rest, opposite(witness.value));
        });
    }
    if (b.unique_items) {
        add_piece(2, [&](ArrayForm &piece) { piece.unique_items = b.unique_items; });
    }
}

void ValueSets::subtract(ObjectForm a, const ObjectForm &b, std::vector<ObjectForm> &pieces) {
    const auto add_piece = [&](auto change) {
        ObjectForm piece = a;
        change(piece);
        keep(pieces, std::move(piece));
    };
    for (const ObjectForm::Member &named : b.members) {
        if (named.is_required && !member(a, named.name).is_required) {
            add_piece([&](ObjectForm &piece) { member(piece, named.name).value = no_value; });
            member(a, named.name).is_required = true;
        }
    }
    subtract_counts(a, b, pieces);

    // A wrong value for a key that `a` names makes a piece of its own. All other keys share one.
    std::vector<ObjectForm::Pattern> others;
    budget_.spend(a.members.size() * b.members.size() / 8);
    for (size_t index = 0; index < a.members.size(); ++index) {
        const ObjectForm::Member named = a.members[index];
        const ObjectForm::Member *in_b = b.find(named.name);
        const ValueSet allowed = in_b ? in_b->value : value_of_other_key(b, named.name);
        const ValueSet outside = both(named.value, opposite(allowed));
        if (!is_surely_empty(outside)) {
            add_piece([&](ObjectForm &piece) {
                piece.members[index].value = outside;
                piece.members[index].is_required = true;
            });
            a.members[index].value = both(named.value, allowed);
        }
    }
    for (const ObjectForm::Member &named : b.members) {
        if (!a.find(named.name) &&
            !is_surely_empty(both(value_of_other_key(a, named.name), opposite(named.value)))) {
            others.push_back({spelling_.literal(named.name), opposite(named.value)});
        }
    }
    for (const ObjectForm::Pattern &pattern : b.patterns) {
        Regex keys = pattern.keys;
        for (const ObjectForm::Pattern &own : a.patterns) {
            if (is_surely_empty(both(own.value, opposite(pattern.value)))) {
                keys = pool_.minus(keys, own.keys);
            }
        }
        if (keys != nothing) {
            keys = pool_.minus(keys, pool_.either(names_of(a), names_of(b)));
        }
        if (keys != nothing) {
            others.push_back({keys, opposite(pattern.value)});
        }
    }
    if (!others.empty()) {
        add_piece([&](ObjectForm &piece) { piece.witnesses.push_back(others); });
    }
    for (const auto &options : b.witnesses) {
        add_piece([&](ObjectForm &piece) {
            for (const ObjectForm::Pattern &option : options) {
                restrict(piece, {option.keys, opposite(option.value)});
            }
        });
    }
}

Values ValueSets::subtract(Values a, const Values &b) {
    a.literals &= ~b.literals;
    a.numbers = b.numbers == numbers_.all() ? nothing : pool_.minus(a.numbers, b.numbers);
    a.strings = b.strings == spelling_.any_text() ? nothing : pool_.minus(a.strings, b.strings);
    const auto subtract_all = [&](auto &forms, const auto &removed) {
        for (const auto &other : removed) {
            for (auto &form : std::exchange(forms, {})) {
                if (intersect(form, other)) {
                    subtract(std::move(form), other, forms);
                } else {
                    keep(forms, std::move(form));
                }
            }
        }
    };
    subtract_all(a.arrays, b.arrays);
    subtract_all(a.objects, b.objects);
    return a;
}

void ValueSets::unite(Values &a, Values b) {
    const auto unite_texts = [&](Regex x, Regex y, Regex all) {
        return x == all || y == all ? all : pool_.either(x, y);
    };
    a.literals |= b.literals;
    a.numbers = unite_texts(a.numbers, b.numbers, numbers_.all());
    a.strings = unite_texts(a.strings, b.strings, spelling_.any_text());
    for (ArrayForm &form : b.arrays) {
        keep(a.arrays, std::move(form));
    }
    for (ObjectForm &form : b.objects) {
        keep(a.objects, std::move(form));
    }
}

} // namespace backplane::grammar
