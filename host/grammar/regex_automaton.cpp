// Takes the derivatives of expressions, and finds out which of them can still match.
#include <array>
#include <queue>
#include <tuple>
#include <unordered_map>

#include "regex.hpp"

namespace backplane::grammar {

void RegexPool::append(std::vector<Edge> &edges, int first, int last, Regex target) const {
    if (target == nothing) {
        return;
    }
    if (!edges.empty() && edges.back().target == target && edges.back().last + 1 == first) {
        edges.back().last = static_cast<uint8_t>(last);
    } else {
        edges.push_back({static_cast<uint8_t>(first), static_cast<uint8_t>(last),
                         matches_empty(target), target});
    }
}

// Calls `combine` with the two targets of each run of bytes over which neither changes.
template <class Combine>
std::vector<Edge> RegexPool::merge(std::span<const Edge> a, std::span<const Edge> b,
                                   Combine combine) {
    std::vector<Edge> merged;
    merged.reserve(a.size() + b.size());
    for (int first = 0; !a.empty() || !b.empty();) {
        int last = 255;
        const auto target_in = [&](std::span<const Edge> list) {
            if (list.empty()) {
                return nothing;
            }
            const bool has_begun = list[0].first <= first;
            last = std::min<int>(last, has_begun ? list[0].last : list[0].first - 1);
            return has_begun ? list[0].target : nothing;
        };
        const Regex from_a = target_in(a);
        const Regex from_b = target_in(b);
        append(merged, first, last, combine(from_a, from_b));
        a = a.subspan(!a.empty() && a[0].last == last);
        b = b.subspan(!b.empty() && b[0].last == last);
        first = last + 1;
    }
    return merged;
}

std::vector<Edge> RegexPool::derive_choice(Regex regex) {
    std::vector<Edge> all;
    std::array<bool, 257> starts_run{};
    for (const Regex option : operands(regex)) {
        for (const Edge edge : edges(option)) {
            all.push_back(edge);
            starts_run[edge.first] = starts_run[edge.last + 1] = true;
        }
    }
    std::ranges::sort(all, std::greater(), &Edge::first);

    std::vector<Edge> merged;
    std::vector<Edge> open; // the edges that cover the run
    std::vector<Regex> targets;
    for (int first = 0; !all.empty() || !open.empty();) {
        first = open.empty() ? all.back().first : first;
        for (; !all.empty() && all.back().first == first; all.pop_back()) {
            open.push_back(all.back());
        }
        int last = first;
        while (!starts_run[last + 1]) {
            ++last;
        }
        targets.clear();
        for (const Edge edge : open) {
            targets.push_back(edge.target);
        }
        append(merged, first, last, choice(targets));
        std::erase_if(open, [&](Edge edge) { return edge.last == last; });
        first = last + 1;
    }
    return merged;
}

std::vector<Edge> RegexPool::derive_multiple(const Node &node) {
    const bool is_after_point = node.c % 2 == 1;
    std::vector<Edge> result;
    if (!is_after_point) {
        append(result, '-', '-', intern(Kind::multiple, node.a, node.b, node.c));
        append(result, '.', '.', intern(Kind::multiple, node.a, node.b, node.c + 1));
    } else if (node.c == 1) {
        append(result, '0', '0', intern(Kind::multiple, node.a, node.b, node.c));
        return result;
    }
    for (int digit = 0; digit < 10; ++digit) {
        const auto remainder = static_cast<uint32_t>((uint64_t{node.b} * 10 + digit) % node.a);
        append(result, '0' + digit, '0' + digit,
               intern(Kind::multiple, node.a, remainder, is_after_point ? node.c - 2 : node.c));
    }
    return result;
}

std::vector<Edge> RegexPool::derive(Regex regex) {
    const Node node = nodes_[regex]; // a copy, since new nodes move the old ones
    switch (node.kind) {
    case Kind::no_text:
    case Kind::no_bytes:
        break;
    case Kind::range:
        return {{static_cast<uint8_t>(node.a), static_cast<uint8_t>(node.b), true, empty_text}};
    case Kind::concat: {
        const auto of_tail = matches_empty(node.a) ? edges(node.b) : std::span<const Edge>();
        return merge(edges(node.a), of_tail,
                     [&](Regex head, Regex tail) { return either(concat(head, node.b), tail); });
    }
    case Kind::choice:
        return derive_choice(regex);
    case Kind::repeat: {
        const auto one_less = [](uint32_t count) {
            return count - (count > 0 && count != unbounded);
        };
        const Regex rest = repeat(node.a, one_less(node.b), one_less(node.c));
        return merge(edges(node.a), {}, [&](Regex part, Regex) { return concat(part, rest); });
    }
    case Kind::shortest:
        return merge(edges(node.a), {}, [&](Regex part, Regex) { return shortest(part); });
    case Kind::both:
    case Kind::counted:
    case Kind::minus: {
        const auto of_a = edges(node.a);
        return merge(of_a, edges(node.b),
                     [&](Regex a, Regex b) { return filter(node.kind, a, b); });
    }
    case Kind::multiple:
        return derive_multiple(node);
    }
    return {};
}

void RegexPool::keep_edges(Regex regex, std::span<const Edge> edges, Progress progress) {
    budget_.spend(edges.size() + 1);
    Node &node = nodes_[regex];
    node.edges = arena_.keep(edges).data();
    node.edge_count = static_cast<uint16_t>(edges.size());
    node.progress = progress;
}

// Those of a filter may lead to states that match nothing.
std::span<const Edge> RegexPool::untrimmed_edges(Regex regex) {
    if (nodes_[regex].progress == Progress::none) {
        const bool is_filter = nodes_[regex].kind >= Kind::both;
        keep_edges(regex, derive(regex), is_filter ? Progress::untrimmed : Progress::done);
    }
    return {nodes_[regex].edges, nodes_[regex].edge_count};
}

std::span<const Edge> RegexPool::edges(Regex regex) {
    const std::span<const Edge> all = untrimmed_edges(regex);
    if (nodes_[regex].progress == Progress::done) {
        return all;
    }
    const auto is_alive = [&](Edge edge) { return if_alive(edge.target) != nothing; };
    if (std::ranges::all_of(all, is_alive)) {
        nodes_[regex].progress = Progress::done;
    } else {
        std::vector<Edge> alive;
        std::ranges::copy_if(all, std::back_inserter(alive), is_alive);
        keep_edges(regex, alive, Progress::done);
    }
    return untrimmed_edges(regex);
}

Transitions RegexPool::transitions(Regex regex) {
    constexpr size_t max_searched_edges = 3;
    if (const Node &node = nodes_[regex]; node.index) {
        return {{node.edges, node.edge_count}, node.index};
    }
    const std::span<const Edge> all = edges(regex);
    if (all.size() > max_searched_edges) {
        std::array<uint8_t, 256> index{};
        for (size_t number = 1; number < all.size(); ++number) {
            std::fill(&index[all[number].first], &index[all[number].last] + 1,
                      static_cast<uint8_t>(number));
        }
        budget_.spend(sizeof index / 16);
        nodes_[regex].index = arena_.keep<uint8_t>(index).data();
    }
    return {all, nodes_[regex].index};
}

bool RegexPool::matches(Regex regex, std::string_view text) {
    budget_.spend(text.size() + 1);
    for (size_t index = 0; index < text.size() && regex != nothing; ++index) {
        regex = Transitions{edges(regex)}.on(static_cast<uint8_t>(text[index])).target;
    }
    return matches_empty(regex);
}

// Searches for a match, and looks first where the least text seems to be missing.
Regex RegexPool::if_alive(Regex regex) {
    if (nodes_[regex].liveness != Liveness::unknown) {
        return nodes_[regex].liveness == Liveness::alive ? regex : nothing;
    }
    using Candidate = std::tuple<uint32_t, size_t, Regex>; // the estimate, the order, the state
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    std::unordered_map<Regex, Regex> reached_from = {{regex, nothing}};
    for (candidates.emplace(0, 0, regex); !candidates.empty();) {
        const Regex state = std::get<2>(candidates.top());
        candidates.pop();
        const std::span<const Edge> onward = untrimmed_edges(state);
        budget_.spend(onward.size() * 2);
        if (std::ranges::any_of(onward, [&](Edge edge) {
                return nodes_[edge.target].liveness == Liveness::alive;
            })) {
            for (Regex on_path = state; on_path != nothing; on_path = reached_from[on_path]) {
                nodes_[on_path].liveness = Liveness::alive;
            }
            return regex;
        }
        for (const Edge edge : onward) {
            const Node &target = nodes_[edge.target];
            if (target.liveness == Liveness::unknown &&
                reached_from.emplace(edge.target, state).second) {
                candidates.emplace(target.min_bytes, reached_from.size(), edge.target);
            }
        }
    }
    for (const auto &[state, from] : reached_from) {
        nodes_[state].liveness = Liveness::dead;
    }
    return nothing;
}

RegexPool::Relaxed RegexPool::relax(Regex regex, int depth) {
    constexpr int max_depth = 12; // Deeper counters stay as they are, which is always right.
    const Node node = nodes_[regex];
    if (!node.has_counter || depth > max_depth) {
        return {regex, unbounded};
    }
    if (node.relaxed.regex != nothing) {
        return node.relaxed;
    }
    uint32_t horizon = unbounded;
    const auto relax_part = [&](Regex part) {
        const Relaxed relaxed = relax(part, depth + 1);
        horizon = std::min(horizon, relaxed.horizon);
        return relaxed.regex;
    };
    Regex result = regex;
    if (node.kind == Kind::repeat) {
        const bool is_endless = node.b >= smallest_relaxed_min;
        result = repeat(node.a, is_endless ? unbounded : node.b);
        horizon = is_endless ? node.b - 1 : node.c;
    } else if (node.kind == Kind::counted) {
        // The count cannot matter while it leaves room for the shortest way to the end.
        const Node &count = nodes_[node.b];
        const uint32_t needed = nodes_[node.a].max_to_end;
        if (count.kind == Kind::repeat && count.b == 0 && count.c > needed) {
            horizon = count.c - needed;
            result = relax_part(node.a);
        }
    } else {
        std::vector<Regex> parts = operands(regex);
        std::ranges::transform(parts, parts.begin(), relax_part);
        result = node.kind == Kind::choice ? choice(parts) : sequence(parts);
    }
    return nodes_[regex].relaxed = {result, horizon};
}

} // namespace backplane::grammar
