// Writes the rules for the texts of the values that a JSON Schema allows.
//
// Of all the texts of a value they allow those that a model is likely to write: members in the
// schema's order, and a bounded amount of white space.
#include <ranges>

#include "regex_parser.hpp"
#include "schema_reader.hpp"
#include "workspace.hpp"

namespace backplane::grammar {
namespace {

class JsonRules {
public:
    JsonRules(Workspace &workspace, ValueSets &sets, const SchemaReader &reader,
              std::optional<Symbol> quote)
        : workspace_(workspace), rules_(workspace.rules), pool_(workspace.pool), sets_(sets),
          reader_(reader), is_json_(!quote),
          space_(is_json_ ? fixed(R"(( |\r?\n[ \t]{0,64})?)") : empty_text),
          quote_(quote.value_or(rules_.text(pool_.bytes("\"")))), comma_(before_space(",")),
          colon_(before_space(is_json_ ? " ?:" : ":")),
          key_start_(is_json_ ? quote_ : rules_.sequence({})),
          next_key_(rules_.sequence({comma_, key_start_})), open_array_(before_space("\\[")),
          close_array_(after_space("\\]")), open_object_(before_space("\\{")),
          close_object_(after_space("\\}")) {}

    Symbol write(ValueSet set) {
        const Symbol start = rule_for(set);
        while (!unwritten_.empty()) {
            const ValueSet next = unwritten_.back();
            unwritten_.pop_back();
            add_values(rule_for(next), sets_.values(next));
        }
        return start;
    }

private:
    using Patterns = std::vector<ObjectForm::Pattern>;

    Regex fixed(std::string_view source) { return parse_regex(source, workspace_.plain); }
    Symbol before_space(std::string_view mark) {
        return rules_.text(pool_.concat(fixed(mark), space_));
    }
    Symbol after_space(std::string_view mark) {
        return rules_.text(pool_.concat(space_, fixed(mark)));
    }

    Symbol rule_for(ValueSet set) {
        const auto [known, is_new] = known_.try_emplace(set);
        if (is_new) {
            known->second = rules_.rule();
            unwritten_.push_back(set);
        }
        return known->second;
    }

    void add_values(Symbol rule, const Values &values) {
        const Regex words[] = {
            (values.literals & Values::null) != 0 ? fixed(is_json_ ? "null" : "null|None")
                                                  : nothing,
            (values.literals & Values::false_value) != 0 ? pool_.bytes("false") : nothing,
            (values.literals & Values::true_value) != 0 ? pool_.bytes("true") : nothing};
        for (const Regex text : {pool_.choice(words), sets_.numbers().written(values.numbers)}) {
            if (text != nothing) {
                rules_.add(rule, {rules_.text(text)});
            }
        }
        if (values.strings != nothing && is_json_) {
            rules_.add(rule, {quote_, to_closing_quote(with_all_escapes(values.strings))});
        } else if (values.strings != nothing) {
            rules_.add(rule, {quote_, rules_.text(values.strings), quote_});
        }
        for (const ArrayForm &form : values.arrays) {
            add_array(rule, form);
        }
        for (const ObjectForm &form : values.objects) {
            add_object(rule, form, 0);
        }
    }

    // Where any string will do, even printable ASCII may be written with \u.
    Regex with_all_escapes(Regex strings) {
        Spelling &spelling = sets_.spelling();
        if (strings != spelling.any_text()) {
            return strings;
        }
        if (free_text_ == nothing) {
            free_text_ = pool_.repeat(
                pool_.either(spelling.any_character(), fixed(R"(\\u00[2-7][0-9A-Fa-f])")), 0);
        }
        return free_text_;
    }

    Symbol to_closing_quote(Regex text) {
        return rules_.text(pool_.concat(text, pool_.bytes("\"")));
    }
    Symbol key(Regex keys) { return is_json_ ? to_closing_quote(keys) : rules_.text(keys); }

    // There is a rule for each number of elements so far and each set of witnesses that is still
    // missing, until the number stops mattering.
    void add_array(Symbol rule, const ArrayForm &form) {
        constexpr size_t max_witnesses = 4;
        if (form.witnesses.size() > max_witnesses) {
            throw std::invalid_argument(fmt::format(
                "the JSON Schema has more than the limit of {} demands such as 'contains' on one "
                "array; use fewer",
                max_witnesses));
        }
        const size_t longest =
            form.rest == no_value ? std::min<size_t>(form.max, form.prefix.size()) : form.max;
        if (form.unique_items && longest > 1) {
            reader_.refuse(*form.unique_items, "this keyword cannot be enforced, since a grammar "
                                               "does not compare elements; remove it");
        }
        size_t last_distinct = std::max<size_t>(form.prefix.size(), 1);
        for (const ArrayForm::Witness &witness : form.witnesses) {
            last_distinct = std::max<size_t>(
                {last_distinct, witness.from, form.min, form.max == unbounded ? 0 : form.max});
        }

        using Place =
            std::pair<uint32_t, unsigned>; // the count, and a bit for each missing witness
        std::map<Place, Symbol> tails;
        std::vector<Place> pending;
        const auto tail = [&](Place place) {
            const auto [known, is_new] = tails.try_emplace(place);
            if (is_new) {
                known->second = rules_.rule();
                pending.push_back(place);
            }
            return known->second;
        };
        rules_.add(rule, {open_array_, tail({0, (1U << form.witnesses.size()) - 1})});
        while (!pending.empty()) {
            const auto [count, missing] = pending.back();
            const Symbol here = tails[pending.back()];
            pending.pop_back();
            if (missing == 0 && count >= std::max<size_t>(form.prefix.size(), 1)) {
                const Symbol more =
                    rules_.repeat(rules_.sequence({comma_, rule_for(form.rest)}),
                                  form.min - std::min(form.min, count),
                                  form.max == unbounded ? unbounded : form.max - count);
                rules_.add(here, {more, close_array_});
                continue;
            }
            if (missing == 0 && count >= form.min) {
                rules_.add(here, {close_array_});
            }
            for (unsigned found = 0; found <= missing && count < form.max; ++found) {
                const ValueSet value = element(form, count, found);
                if ((found & ~missing) == 0 && value != no_value) {
                    const Symbol after =
                        tail({static_cast<uint32_t>(std::min<size_t>(count + 1, last_distinct)),
                              missing - found});
                    const Symbol parts[] = {comma_, rule_for(value), after};
                    rules_.add(here, std::span(parts).subspan(count == 0));
                }
            }
        }
    }

    // Returns the values with which an element satisfies a set of witnesses.
    ValueSet element(const ArrayForm &form, uint32_t index, unsigned witnesses) {
        ValueSet value = form.at(index);
        for (size_t bit = 0; bit < form.witnesses.size(); ++bit) {
            if ((witnesses >> bit & 1) != 0) {
                const ArrayForm::Witness &witness = form.witnesses[bit];
                value = index < witness.from ? no_value : sets_.both(value, witness.value);
            }
        }
        return value;
    }

    Patterns intersect(const Patterns &a, const Patterns &b) {
        Patterns result;
        for (const ObjectForm::Pattern &from_a : a) {
            for (const ObjectForm::Pattern &from_b : b) {
                workspace_.budget.spend(4);
                const ObjectForm::Pattern pattern = {
                    sets_.intersect_strings(from_a.keys, from_b.keys),
                    sets_.both(from_a.value, from_b.value)};
                if (pattern.keys != nothing && pattern.value != no_value) {
                    result.push_back(pattern);
                }
            }
        }
        return result;
    }

    // Splits the keys that a form does not name into classes that each have one set of values.
    Patterns other_members(const ObjectForm &form) {
        const Regex any_key = sets_.spelling().any_text();
        Patterns classes = {{is_json_ ? any_key : fixed(R"([^\s:,{}\[\]]+)"), any_value}};
        for (const ObjectForm::Pattern &pattern : form.patterns) {
            classes =
                intersect(classes, {pattern, {pool_.minus(any_key, pattern.keys), any_value}});
        }
        const Regex names = classes.empty() ? nothing : sets_.names_of(form);
        for (ObjectForm::Pattern &other : classes) {
            other.keys = pool_.minus(other.keys, names);
        }
        return classes;
    }

    Symbol one_member_of(const Patterns &patterns) {
        const Symbol rule = rules_.rule();
        for (const ObjectForm::Pattern &pattern : patterns) {
            rules_.add(rule, {key(pattern.keys), colon_, rule_for(pattern.value)});
        }
        return rule;
    }

    // A witness is a named member or one of the others. The first `decided` are among the others.
    void add_object(Symbol rule, const ObjectForm &form, size_t decided) {
        const Nesting nesting(workspace_.depth);
        nesting.check();
        if (decided == form.witnesses.size()) {
            add_members(rule, form);
            return;
        }
        add_object(rule, form, decided + 1);
        for (size_t index = 0; index < form.members.size(); ++index) {
            const std::string name = sets_.spelling().spell(form.members[index].name);
            for (const ObjectForm::Pattern &option : form.witnesses[decided]) {
                if (!pool_.matches(option.keys, name)) {
                    continue;
                }
                const ValueSet value = sets_.both(form.members[index].value, option.value);
                if (!sets_.is_surely_empty(value)) {
                    ObjectForm narrowed = form;
                    narrowed.members[index].value = value;
                    narrowed.members[index].is_required = true;
                    narrowed.witnesses.erase(narrowed.witnesses.begin() +
                                             static_cast<ptrdiff_t>(decided));
                    add_object(rule, narrowed, decided);
                }
            }
        }
    }

    // Going from the last member to the first, this keeps two rules for each number of members so
    // far: `more` begins at the next key, and `tail` before the comma or the closing brace.
    void add_members(Symbol rule, const ObjectForm &form) {
        const Patterns others = other_members(form);
        Patterns last_other = others;
        for (const Patterns &options : form.witnesses) {
            last_other = intersect(last_other, options);
        }
        if (!form.witnesses.empty() && last_other.empty()) {
            return;
        }
        // Two other members could have the same key, so only one of them counts towards the
        // minimum.
        if (!others.empty() && form.min > form.members.size() + 1) {
            throw std::invalid_argument(
                "the JSON Schema's keyword minProperties cannot be enforced where it needs several "
                "properties that the schema does not name; name them, or lower it");
        }
        const auto required = static_cast<size_t>(
            std::ranges::count_if(form.members, &ObjectForm::Member::is_required));
        const size_t min = form.min > required ? form.min : 0;
        const bool has_max =
            form.max != unbounded && (!others.empty() || form.max < form.members.size());
        const size_t top = std::min<size_t>(form.members.size(), has_max ? form.max : min);

        const Symbol other = rules_.sequence({one_member_of(others), next_key_});
        const Symbol last = one_member_of(last_other);
        std::vector<Symbol> more(top + 1);
        std::vector<Symbol> tail(top + 1);
        bool may_end = form.witnesses.empty();
        const auto make_tails = [&] {
            for (size_t count = 0; count <= top; ++count) {
                tail[count] = rules_.sequence({next_key_, more[count]});
                if (may_end && count >= min) {
                    rules_.add(tail[count], {close_object_});
                }
            }
        };
        for (size_t count = 0; count <= top; ++count) {
            more[count] = rules_.rule();
            if (!others.empty() && count + 1 >= min && count < form.max) {
                const uint32_t room =
                    has_max ? form.max - static_cast<uint32_t>(count) - 1 : unbounded;
                rules_.add(more[count], {rules_.repeat(other, 0, room), last, close_object_});
            }
        }
        for (const ObjectForm::Member &member : form.members | std::views::reverse) {
            if (member.value == no_value && !member.is_required) {
                continue;
            }
            make_tails();
            const Symbol name = key(sets_.spelling().literal(member.name));
            for (size_t count = 0; count <= top; ++count) {
                more[count] = member.is_required ? rules_.rule() : rules_.sequence({more[count]});
                if (count < form.max) {
                    rules_.add(more[count], {name, colon_, rule_for(member.value),
                                             tail[std::min(count + 1, top)]});
                }
            }
            may_end &= !member.is_required;
        }
        rules_.add(rule, {open_object_, key_start_, more[0]});
        if (may_end && min == 0) {
            rules_.add(rule, {open_object_, close_object_});
        }
    }

    Workspace &workspace_;
    RuleBuilder &rules_;
    RegexPool &pool_;
    ValueSets &sets_;
    const SchemaReader &reader_;
    const bool is_json_;
    const Regex space_;
    const Symbol quote_;
    const Symbol comma_;
    const Symbol colon_;
    const Symbol key_start_;
    const Symbol next_key_;
    const Symbol open_array_;
    const Symbol close_array_;
    const Symbol open_object_;
    const Symbol close_object_;
    Regex free_text_ = nothing;
    std::unordered_map<ValueSet, Symbol> known_;
    std::vector<ValueSet> unwritten_;
};

} // namespace

Symbol read_json_schema(std::string_view text, Workspace &workspace, std::optional<Symbol> quote) {
    JsonNumbers numbers(workspace.plain);
    ValueSets sets(quote ? workspace.plain : workspace.escaped, numbers);
    SchemaReader reader(text, sets);
    return JsonRules(workspace, sets, reader, quote).write(reader.root());
}

Regex read_schema_strings(std::string_view text, Spelling &spelling) {
    JsonNumbers numbers(spelling);
    ValueSets sets(spelling, numbers);
    SchemaReader reader(text, sets);
    return sets.values(reader.root()).strings;
}

} // namespace backplane::grammar
