#include "lexer.hpp"

namespace backplane::grammar {
namespace {

// Most tokens are no longer than this, so states that act alike for as long differ in few tokens.
constexpr uint32_t min_horizon = 7;

} // namespace

Lexer::Lexer(const TokenTrie &trie) : trie_(trie) {
    const TokenTrie::Node root[] = {TokenTrie::root};
    pool_.reserve(max_lexer_bytes); // Moving the states would hold up a mask.
    intern_places({});
    intern_places(root);
}

size_t Lexer::memory_bytes() const {
    return pool_.memory_bytes() + arena_.bytes() + reaches_.size() * sizeof(Reach) +
           reach_table_.bytes();
}

Lexer::Places Lexer::intern_places(std::span<const TokenTrie::Node> nodes) {
    uint64_t hash = 0;
    for (const TokenTrie::Node node : nodes) {
        hash = mix(hash, node);
    }
    Places places = places_table_.find(
        hash, [&](Places known) { return std::ranges::equal(places_[known], nodes); });
    if (places == InternTable::absent) {
        places = static_cast<Places>(places_.size());
        places_.emplace_back(arena_.keep(nodes));
        places_table_.insert(hash, places);
    }
    return places;
}

// Follows an edge to a node. Returns whether all the tokens at and below the node are allowed, in
// which case it does not matter that the terminal could end there.
inline bool Lexer::enter(TokenTrie::Node node, Edge edge) {
    for (const int32_t token : trie_.tokens_at(node)) {
        added_.push_back(token);
    }
    if (trie_.branch(node).child_count == 0 || walk(node, edge.target)) {
        return true;
    }
    if (edge.accepts) {
        ends_.push_back(node);
    }
    return false;
}

// Collects the tokens below a node that the expression allows. Returns whether that is all of them.
bool Lexer::walk(TokenTrie::Node node, Regex regex) {
    const TokenTrie::Branch branch = trie_.branch(node);
    const Transitions state = pool_.transitions(regex);
    const uint8_t *const bytes = trie_.bytes();
    const uint8_t *child = bytes + branch.first_child;
    const uint8_t *const end = child + branch.child_count;
    size_t whole_children = 0;
    if (state.index) {
        for (; child != end; ++child) {
            if (const Edge edge = state.on(*child); edge.target != nothing) {
                whole_children += enter(static_cast<TokenTrie::Node>(child - bytes), edge);
            }
        }
    } else {
        for (const Edge edge : state.edges) {
            for (child = std::lower_bound(child, end, edge.first);
                 child != end && *child <= edge.last; ++child) {
                whole_children += enter(static_cast<TokenTrie::Node>(child - bytes), edge);
            }
        }
    }
    budget_.spend(1);
    return whole_children == branch.child_count;
}

bool Lexer::act_alike(Regex a, Regex b, uint32_t bytes) {
    if (a == b || a == nothing || b == nothing) {
        return a == b;
    }
    const RegexPool::Relaxed relaxed_a = pool_.relaxed(a);
    const RegexPool::Relaxed relaxed_b = pool_.relaxed(b);
    return relaxed_a.regex == relaxed_b.regex &&
           std::min(relaxed_a.horizon, relaxed_b.horizon) >= bytes;
}

// Collects how the expression differs from a similar one below a node. It passes over each subtree
// in which the two have come to act alike.
void Lexer::compare(TokenTrie::Node node, Regex regex, Regex similar) {
    const TokenTrie::Branch branch = trie_.branch(node);
    if (branch.child_count == 0) {
        return;
    }
    budget_.spend(2);
    const Transitions state = pool_.transitions(regex);
    const Transitions similar_state = pool_.transitions(similar);
    for (auto child = branch.first_child; child < branch.first_child + branch.child_count;
         ++child) {
        const Edge edge = state.on(trie_.bytes()[child]);
        const Edge similar_edge = similar_state.on(trie_.bytes()[child]);
        if (act_alike(edge.target, similar_edge.target, trie_.branch(child).height)) {
            continue;
        }
        if (similar_edge.target == nothing) {
            enter(child, edge);
            continue;
        }
        if (edge.target == nothing) {
            const auto tokens = trie_.tokens_at(child);
            removed_.insert(removed_.end(), tokens.begin(), tokens.end());
        }
        if (edge.accepts && trie_.branch(child).child_count > 0) {
            ends_.push_back(child);
        } else if (similar_edge.accepts) {
            removed_ends_.push_back(child);
        }
        compare(child, edge.target, similar_edge.target);
    }
}

// Returns the relaxed state to which the first bytes of the most tokens lead.
Lexer::Successor Lexer::usual_successor(Regex regex) {

    const size_t min_tokens = trie_.token_count() / 256;
    std::vector<Successor> successors;
    Successor usual;
    size_t all_tokens = 0;
    for (const Edge edge : pool_.edges(regex)) {
        const size_t tokens = trie_.count_beginning_with(edge.first, edge.last);
        all_tokens += tokens;
        if (tokens <= min_tokens) {
            continue;
        }
        const RegexPool::Relaxed target = pool_.relaxed(edge.target);
        if (target.horizon < min_horizon) {
            continue;
        }
        auto known = std::ranges::find(successors, target.regex, &Successor::regex);
        if (known == successors.end()) {
            known = successors.insert(known, {target.regex});
        }
        known->tokens += tokens;
        usual = known->tokens > usual.tokens ? *known : usual;
    }
    usual.all_tokens = all_tokens;
    return usual;
}

// A state that allows many tokens is mostly like its relaxed form, or soon leads to one that loops,
// such as the inside of a string. Returns that state, or `nothing`.
Regex Lexer::find_similar(Regex regex) {
    Successor usual = usual_successor(regex);
    if (const RegexPool::Relaxed relaxed = pool_.relaxed(regex);
        usual.regex != nothing && relaxed.regex != regex && relaxed.horizon > min_horizon) {
        return relaxed.regex;
    }
    const size_t shared_tokens = usual.tokens;
    for (int hops = 0; hops < 3 && usual.regex != nothing && usual.regex != regex; ++hops) {
        const Successor next = usual_successor(usual.regex);
        if (next.regex == usual.regex) {
            return 2 * shared_tokens < next.all_tokens ? nothing : usual.regex;
        }
        usual = next;
    }
    return nothing;
}

void Lexer::make_own_slice(Reach &reach) {
    std::vector<uint32_t> mask(trie_.mask_words());
    add_tokens(reach, mask);
    budget_.spend(mask.size() / 2);
    reach.slice = arena_.keep<uint32_t>(mask);
    reach.added = reach.removed = {};
}

// The mask of a similar state is a slice of the vocabulary that this one can take whole.
Lexer::Reach Lexer::find_reach(Regex regex, Places from) {
    constexpr size_t max_depth = 3; // of states that each start from the next
    const Nesting nesting(depth_);
    const Regex other = from == token_start && depth_ < max_depth ? find_similar(regex) : nothing;
    Reach *similar = other != nothing ? &kept_reach(other, token_start) : nullptr;
    if (similar && similar->slice.empty()) {
        similar = nullptr;
    } else if (similar && similar->added.size() + similar->removed.size() > 0) {
        make_own_slice(*similar);
    }
    added_.clear();
    removed_.clear();
    ends_.clear();
    removed_ends_.clear();
    Reach result = {regex, from};
    if (similar) {
        compare(TokenTrie::root, regex, similar->regex);
        result.slice = similar->slice;
    } else {
        for (const TokenTrie::Node node : places_[from]) {
            walk(node, regex);
        }
    }

    std::ranges::sort(ends_);
    if (similar) {
        std::ranges::sort(removed_ends_);
        const auto own_count = static_cast<ptrdiff_t>(ends_.size());
        std::ranges::set_difference(places_[similar->ends], removed_ends_,
                                    std::back_inserter(ends_));
        std::inplace_merge(ends_.begin(), ends_.begin() + own_count, ends_.end());
    }
    ends_.erase(std::unique(ends_.begin(), ends_.end()), ends_.end());
    result.ends = ends_.empty() ? nowhere : intern_places(ends_);

    // Long lists take more time to apply than a mask of their own.
    result.added = added_;
    result.removed = removed_;
    if (added_.size() + removed_.size() > trie_.mask_words() / 8) {
        make_own_slice(result);
    }
    result.added = arena_.keep(result.added);
    result.removed = arena_.keep(result.removed);
    return result;
}

Lexer::Reach &Lexer::kept_reach(Regex regex, Places from) {
    budget_.spend(4);
    const uint64_t hash = mix(mix(0, regex), uint64_t{from} << 32 | from);
    const uint32_t known = reach_table_.find(hash, [&](uint32_t index) {
        return reaches_[index].regex == regex && reaches_[index].from == from;
    });
    if (known != InternTable::absent) {
        return reaches_[known];
    }
    reaches_.push_back(find_reach(regex, from));
    reach_table_.insert(hash, static_cast<uint32_t>(reaches_.size() - 1));
    return reaches_.back();
}

void Lexer::add_tokens(const Reach &reach, std::span<uint32_t> mask) {
    budget_.spend((reach.slice.size() + 4 * (reach.added.size() + reach.removed.size())) / 64);
    // What the slice must not add may be in the mask for another reason.
    to_clear_.clear();
    std::ranges::copy_if(reach.removed, std::back_inserter(to_clear_),
                         [&](int32_t token) { return !has_token(mask, token); });
    std::ranges::transform(reach.slice, mask, mask.begin(), std::bit_or());
    for (const int32_t token : to_clear_) {
        clear_token(mask, token);
    }
    for (const int32_t token : reach.added) {
        set_token(mask, token);
    }
}

} // namespace backplane::grammar
