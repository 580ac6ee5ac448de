// Builds expressions in a normal form. regex_automaton.cpp takes their derivatives.
#include "regex.hpp"

namespace backplane::grammar {
namespace {

constexpr size_t steps_per_node = 8;

// Small counts have too short a horizon to be worth relaxing.
bool is_worth_relaxing(uint32_t min, uint32_t max) {
    constexpr uint32_t smallest_max = 4;
    constexpr uint32_t smallest_max_beside_min = 12;
    if (min >= RegexPool::smallest_relaxed_min) {
        return min != unbounded;
    }
    return max != unbounded && max >= (min == 0 ? smallest_max : smallest_max_beside_min);
}

uint32_t saturated(uint64_t count) {
    return static_cast<uint32_t>(std::min<uint64_t>(count, unbounded));
}

} // namespace

RegexPool::RegexPool(Budget &budget) : budget_(budget) {
    nodes_.push_back({.kind = Kind::no_text, .liveness = Liveness::dead});
    nodes_.push_back({.kind = Kind::no_bytes, .matches_empty = true});
}

// Fills in what follows from a node's operands.
void RegexPool::describe(Node &node) const {
    const auto include = [&](Regex operand) -> const Node & {
        const Node &part = nodes_[operand];
        node.depth = std::max<uint16_t>(node.depth, part.depth + 1);
        node.has_counter |= part.has_counter;
        return part;
    };
    switch (node.kind) {
    case Kind::no_text:
    case Kind::no_bytes:
        break;
    case Kind::range:
        node.min_bytes = node.max_to_end = 1;
        break;
    case Kind::concat: {
        // A derivative reaches the tail only through a head that matches "".
        const Node &head = include(node.a);
        const Node &tail = head.matches_empty ? include(node.b) : nodes_[node.b];
        node.has_counter |= tail.has_counter;
        node.matches_empty = head.matches_empty && tail.matches_empty;
        node.min_bytes = saturated(uint64_t{head.min_bytes} + tail.min_bytes);
        node.max_to_end =
            std::max(saturated(uint64_t{head.max_to_end} + tail.min_bytes), tail.max_to_end);
        break;
    }
    case Kind::choice:
        node.min_bytes = unbounded;
        for (const Regex operand : std::span(operands_).subspan(node.a, node.b)) {
            const Node &option = include(operand);
            node.matches_empty |= option.matches_empty;
            node.min_bytes = std::min(node.min_bytes, option.min_bytes);
            node.max_to_end = std::max(node.max_to_end, option.max_to_end);
        }
        break;
    case Kind::repeat: {
        const Node &part = include(node.a);
        node.has_counter = is_worth_relaxing(node.b, node.c);
        node.matches_empty = node.b == 0;
        node.min_bytes = saturated(uint64_t{part.min_bytes} * node.b);
        node.max_to_end = saturated(uint64_t{part.max_to_end} + node.min_bytes);
        break;
    }
    case Kind::shortest: {
        const Node &part = include(node.a);
        node.has_counter = false;
        node.min_bytes = part.min_bytes;
        node.max_to_end = part.max_to_end;
        break;
    }
    case Kind::both:
    case Kind::counted:
    case Kind::minus: {
        const Node &a = include(node.a);
        const Node &b = include(node.b);
        const bool is_minus = node.kind == Kind::minus;
        node.has_counter = node.kind == Kind::counted && b.has_counter;
        node.matches_empty = a.matches_empty && b.matches_empty != is_minus;
        node.min_bytes = saturated(uint64_t{a.min_bytes} + (is_minus ? 0 : b.min_bytes));
        node.max_to_end = unbounded;
        break;
    }
    case Kind::multiple: {
        uint64_t remainder = node.b;
        for (uint32_t decimals = node.c / 2; decimals > 0; --decimals) {
            remainder = remainder * 10 % node.a;
        }
        node.matches_empty = remainder == 0;
        node.max_to_end = unbounded;
        break;
    }
    }
    if (node.kind >= Kind::both && !node.matches_empty) {
        node.liveness = Liveness::unknown;
    }
}

Regex RegexPool::add(Node node, uint64_t hash) {
    budget_.spend(steps_per_node);
    describe(node);
    if (node.depth > max_regex_depth) {
        throw std::invalid_argument(
            fmt::format("the grammar has more than the limit of {} optional or nested parts in a "
                        "row; write them as a repetition, such as x{{0,2000}}",
                        max_regex_depth));
    }
    const auto regex = static_cast<Regex>(nodes_.size());
    nodes_.push_back(node);
    table_.insert(hash, regex);
    return regex;
}

Regex RegexPool::intern(Kind kind, uint32_t a, uint32_t b, uint32_t c) {
    budget_.spend(1);
    const uint64_t hash =
        mix(mix(uint64_t{c} << 8 | static_cast<uint8_t>(kind), uint64_t{a} << 32), b);
    const Regex known = table_.find(hash, [&](Regex regex) {
        const Node &node = nodes_[regex];
        return node.kind == kind && node.a == a && node.b == b && node.c == c;
    });
    return known != InternTable::absent ? known : add({kind, a, b, c}, hash);
}

Regex RegexPool::byte_range(uint8_t first, uint8_t last) {
    return first <= last ? intern(Kind::range, first, last) : nothing;
}

Regex RegexPool::bytes(std::string_view text) {
    Regex result = empty_text;
    for (size_t index = text.size(); index-- > 0;) {
        const auto byte = static_cast<uint8_t>(text[index]);
        result = concat(byte_range(byte, byte), result);
    }
    return result;
}

Regex RegexPool::concat(Regex head, Regex tail) {
    if (head == nothing || tail == nothing) {
        return nothing;
    }
    if (head == empty_text || tail == empty_text) {
        return head == empty_text ? tail : head;
    }
    return intern(Kind::concat, head, tail);
}

Regex RegexPool::sequence(std::span<const Regex> parts) {
    Regex result = empty_text;
    for (size_t index = parts.size(); index-- > 0;) {
        result = concat(parts[index], result);
    }
    return result;
}

// An option such as a?b matches all that its tail b does. Without this, the states of a row of n
// optional parts would each list up to n of its tails, and a derivative would take n² steps.
void RegexPool::drop_covered_tails(std::vector<Regex> &sorted) {
    const auto lowest = std::ranges::upper_bound(sorted, empty_text);
    std::vector<Regex> covered;
    for (Regex option : std::span(lowest, sorted.end())) {
        // A tail is older than its whole, and so has a lower number.
        while (option > *lowest && nodes_[option].kind == Kind::concat &&
               matches_empty(nodes_[option].a)) {
            budget_.spend(1);
            option = nodes_[option].b;
            if (std::ranges::binary_search(sorted, option)) {
                covered.push_back(option);
                break; // The rest of the row is followed from that option.
            }
        }
    }
    std::ranges::sort(covered);
    std::erase_if(sorted,
                  [&](Regex option) { return std::ranges::binary_search(covered, option); });
}

Regex RegexPool::choice(std::span<const Regex> options) {
    if (options.size() == 1) {
        return options[0];
    }
    std::vector<Regex> flat;
    flat.reserve(options.size());
    for (const Regex option : options) {
        const Node &node = nodes_[option];
        if (node.kind == Kind::choice) {
            budget_.spend(node.b);
            flat.insert(flat.end(), &operands_[node.a], &operands_[node.a] + node.b);
        } else if (option != nothing) {
            flat.push_back(option);
        }
    }
    budget_.spend(options.size());
    std::ranges::sort(flat);
    flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
    drop_covered_tails(flat);
    if (flat.size() <= 1) {
        return flat.empty() ? nothing : flat[0];
    }

    uint64_t hash = 0;
    for (const Regex option : flat) {
        hash = mix(hash, option);
    }
    const Regex known = table_.find(hash, [&](Regex regex) {
        const Node &node = nodes_[regex];
        return node.kind == Kind::choice &&
               std::ranges::equal(std::span(operands_).subspan(node.a, node.b), flat);
    });
    if (known != InternTable::absent) {
        return known;
    }
    const auto first = static_cast<uint32_t>(operands_.size());
    operands_.insert(operands_.end(), flat.begin(), flat.end());
    return add({Kind::choice, first, static_cast<uint32_t>(flat.size())}, hash);
}

Regex RegexPool::either(Regex a, Regex b) {
    if (a == nothing || b == nothing || a == b) {
        return a == nothing ? b : a;
    }
    const Regex options[] = {a, b};
    return choice(options);
}

Regex RegexPool::repeat(Regex part, uint32_t min, uint32_t max) {
    if (min > max || (part == nothing && min > 0)) {
        return nothing;
    }
    if (max == 0 || part == nothing || part == empty_text) {
        return empty_text;
    }
    const Node &node = nodes_[part];
    const bool is_star = node.kind == Kind::repeat && node.b == 0 && node.c == unbounded;
    if (is_star || (max == 1 && (min == 1 || node.matches_empty))) {
        return part;
    }
    return intern(Kind::repeat, part, node.matches_empty ? 0 : min, max);
}

Regex RegexPool::shortest(Regex part) {
    if (part == nothing || matches_empty(part)) {
        return part == nothing ? nothing : empty_text;
    }
    return intern(Kind::shortest, part);
}

// The result may be a filter that matches nothing; if_alive() tells.
Regex RegexPool::filter(Kind kind, Regex a, Regex b) {
    if (kind == Kind::minus) {
        if (a == nothing || a == b || (a == empty_text && matches_empty(b))) {
            return nothing;
        }
        return b == nothing || a == empty_text ? a : intern(kind, a, b);
    }
    if (a == nothing || b == nothing) {
        return nothing;
    }
    if (a == empty_text || b == empty_text) {
        return matches_empty(a) && matches_empty(b) ? empty_text : nothing;
    }
    if (kind == Kind::counted) {
        const Node &count = nodes_[b];
        const bool allows_all = count.kind == Kind::repeat && count.b == 0 && count.c == unbounded;
        return allows_all ? a : intern(kind, a, b);
    }
    return a == b ? a : intern(kind, std::min(a, b), std::max(a, b));
}

Regex RegexPool::both(Regex a, Regex b) {
    return if_alive(filter(Kind::both, a, b));
}

Regex RegexPool::minus(Regex a, Regex b) {
    return if_alive(filter(Kind::minus, a, b));
}

Regex RegexPool::with_length(Regex texts, Regex unit, uint32_t min, uint32_t max) {
    const Regex count = repeat(unit, min, max);
    return texts == repeat(unit, 0) ? count : if_alive(filter(Kind::counted, texts, count));
}

Regex RegexPool::multiple_of(uint32_t divisor, uint32_t decimals) {
    return intern(Kind::multiple, divisor, 0, decimals * 2);
}

std::vector<Regex> RegexPool::operands(Regex regex) const {
    const Node &node = nodes_[regex];
    switch (node.kind) {
    case Kind::choice:
        return {&operands_[node.a], &operands_[node.a] + node.b};
    case Kind::repeat:
    case Kind::shortest:
        return {node.a};
    case Kind::concat:
    case Kind::both:
    case Kind::counted:
    case Kind::minus:
        return {node.a, node.b};
    default:
        return {};
    }
}

Regex RegexPool::import(const RegexPool &source, Regex regex, std::vector<Regex> &copies) {
    if (copies.empty()) {
        copies.assign(source.nodes_.size(), nothing);
        copies[empty_text] = empty_text;
    }
    if (regex == nothing || copies[regex] != nothing) {
        return copies[regex];
    }
    for (std::vector<Regex> pending = {regex}; !pending.empty();) {
        const Regex original = pending.back();
        const size_t waiting = pending.size();
        std::vector<Regex> parts = source.operands(original);
        for (Regex &part : parts) {
            if (copies[part] == nothing) {
                pending.push_back(part);
            }
            part = copies[part];
        }
        if (pending.size() > waiting) {
            continue;
        }
        pending.pop_back();
        const Node &node = source.nodes_[original];
        const Regex copy = node.kind == Kind::choice
                               ? choice(parts)
                               : intern(node.kind, parts.empty() ? node.a : parts[0],
                                        parts.size() < 2 ? node.b : parts[1], node.c);
        nodes_[copy].liveness = Liveness::alive;
        copies[original] = copy;
    }
    return copies[regex];
}

size_t RegexPool::memory_bytes() const {
    return nodes_.size() * sizeof(Node) + operands_.size() * sizeof(Regex) + table_.bytes() +
           arena_.bytes();
}

} // namespace backplane::grammar
