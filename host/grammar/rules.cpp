#include "rules.hpp"

#include <numeric>

namespace backplane::grammar {

size_t Rules::memory_bytes() const {
    return symbols.size() * sizeof(Definition) +
           (alternatives.size() + bodies.size()) * sizeof(uint32_t) + pool.memory_bytes();
}

Symbol RuleBuilder::add_symbol(Rules::Definition definition) {
    budget_.spend(4);
    symbols_.push_back(definition);
    return static_cast<Symbol>(symbols_.size() - 1);
}

Symbol RuleBuilder::text(Regex regex) {
    const auto [known, is_new] = known_texts_.try_emplace(regex);
    if (is_new) {
        known->second = add_symbol({Rules::Kind::text, pool_.matches_empty(regex), regex});
    }
    return known->second;
}

Symbol RuleBuilder::tokens(const IntervalSet &ids) {
    const auto [known, is_new] = known_tokens_.try_emplace(ids);
    if (is_new) {
        known->second =
            add_symbol({Rules::Kind::tokens, false, static_cast<uint32_t>(token_sets_.size())});
        token_sets_.push_back(ids);
    }
    return known->second;
}

void RuleBuilder::add(Symbol rule, std::span<const Symbol> alternative) {
    budget_.spend(2 * alternative.size() + 4);
    alternatives_.push_back(
        {rule, static_cast<uint32_t>(parts_.size()), static_cast<uint32_t>(alternative.size())});
    parts_.insert(parts_.end(), alternative.begin(), alternative.end());
}

Symbol RuleBuilder::sequence(std::initializer_list<Symbol> parts) {
    const Symbol result = rule();
    add(result, parts);
    return result;
}

// This and at_most() halve the count by repeating pairs, so any count takes few rules.
Symbol RuleBuilder::exactly(Symbol part, uint32_t count) {
    if (count <= 1) {
        return count == 1 ? part : sequence({});
    }
    const Symbol pairs = exactly(sequence({part, part}), count / 2);
    return count % 2 == 0 ? pairs : sequence({part, pairs});
}

Symbol RuleBuilder::at_most(Symbol part, uint32_t count) {
    if (count > 1 && count % 2 == 1 && count != unbounded) {
        return sequence({at_most(sequence({part, part}), count / 2), at_most(part, 1)});
    }
    const Symbol result = sequence({});
    if (count == unbounded) {
        add(result, {result, part});
    } else if (count == 1) {
        add(result, {part});
    } else if (count > 1) {
        add(result, {part, at_most(part, count - 1)});
    }
    return result;
}

Symbol RuleBuilder::repeat(Symbol part, uint32_t min, uint32_t max) {
    if (min >= max) {
        return min == max ? exactly(part, min) : rule();
    }
    const Symbol optional = at_most(part, max == unbounded ? unbounded : max - min);
    return min == 0 ? optional : sequence({exactly(part, min), optional});
}

std::span<const Symbol> RuleBuilder::parts_of(const Alternative &alternative) const {
    return std::span(parts_).subspan(alternative.first, alternative.count);
}

// Makes a property hold for each rule that has an alternative for whose symbols it all holds.
void RuleBuilder::spread(std::vector<bool> &holds) const {
    // The alternatives in which symbol s occurs are uses[first_use[s]] up to first_use[s + 1].
    std::vector<uint32_t> first_use(symbols_.size() + 1);
    for (const Symbol symbol : parts_) {
        ++first_use[symbol];
    }
    std::partial_sum(first_use.begin(), first_use.end(), first_use.begin());
    std::vector<uint32_t> uses(parts_.size());
    std::vector<uint32_t> missing(alternatives_.size());
    std::vector<Symbol> pending;
    for (uint32_t index = 0; index < alternatives_.size(); ++index) {
        for (const Symbol symbol : parts_of(alternatives_[index])) {
            uses[--first_use[symbol]] = index;
            missing[index] += !holds[symbol];
        }
        if (missing[index] == 0) {
            pending.push_back(alternatives_[index].rule);
        }
    }
    while (!pending.empty()) {
        const Symbol symbol = pending.back();
        pending.pop_back();
        if (holds[symbol]) {
            continue;
        }
        holds[symbol] = true;
        for (uint32_t use = first_use[symbol]; use < first_use[symbol + 1]; ++use) {
            if (--missing[uses[use]] == 0) {
                pending.push_back(alternatives_[uses[use]].rule);
            }
        }
    }
}

std::unique_ptr<const Rules> RuleBuilder::finish(Symbol start) {
    auto rules = std::make_unique<Rules>();
    rules->top = sequence({start});

    std::vector<bool> matches_some;
    std::vector<bool> matches_empty;
    for (const Rules::Definition &symbol : symbols_) {
        matches_some.push_back(
            (symbol.kind == Rules::Kind::text && symbol.value != nothing) ||
            (symbol.kind == Rules::Kind::tokens && !token_sets_[symbol.value].intervals().empty()));
        matches_empty.push_back(symbol.matches_empty);
    }
    spread(matches_some);
    spread(matches_empty);
    if (!matches_some[start]) {
        return nullptr;
    }

    // The new pool gets only the terminals, and none of what it took to make them.
    std::vector<Regex> copies;
    rules->symbols = symbols_;
    rules->token_sets = token_sets_;
    for (Symbol symbol = 0; symbol < symbols_.size(); ++symbol) {
        Rules::Definition &definition = rules->symbols[symbol];
        definition.matches_empty = matches_empty[symbol];
        if (definition.kind == Rules::Kind::text) {
            definition.value = rules->pool.import(pool_, definition.value, copies);
        }
    }
    std::ranges::sort(alternatives_, {}, &Alternative::rule);
    for (const Alternative &alternative : alternatives_) {
        const std::span<const Symbol> parts = parts_of(alternative);
        if (!std::ranges::all_of(parts, [&](Symbol part) { return bool{matches_some[part]}; })) {
            continue;
        }
        Rules::Definition &definition = rules->symbols[alternative.rule];
        if (definition.count++ == 0) {
            definition.value = static_cast<uint32_t>(rules->alternatives.size());
        }
        rules->alternatives.push_back(static_cast<uint32_t>(rules->bodies.size()));
        rules->bodies.insert(rules->bodies.end(), parts.begin(), parts.end());
        rules->bodies.push_back(alternative.rule | Rules::end_mark);
    }
    return rules;
}

} // namespace backplane::grammar
