// Regular expressions over bytes, with intersection and difference, as the states of an automaton
// that is built on demand.
//
// The state after a byte is the expression's derivative: the expression for what may follow that
// byte. Equal expressions have one number, so the automaton is finite. Every expression but
// `nothing` matches some text, so a text that has a state can always be finished.
#pragma once

#include <string_view>
#include <vector>

#include "interning.hpp"
#include "limits.hpp"

namespace backplane::grammar {

using Regex = uint32_t;
constexpr Regex nothing = 0;    // matches no text
constexpr Regex empty_text = 1; // matches only ""

// The bytes from `first` to `last` lead to `target`.
struct Edge {
    uint8_t first = 0;
    uint8_t last = 0;
    bool accepts = false; // whether the target matches ""
    Regex target = nothing;
};

// A state's edges, in the order of their bytes. They last as long as the pool.
struct Transitions {
    std::span<const Edge> edges;
    const uint8_t *index = nullptr; // [256], the edge to try for each byte; null if there are few

    // Returns an edge to `nothing` if the byte cannot follow.
    Edge on(uint8_t byte) const {
        if (index) {
            const Edge edge = edges[index[byte]];
            return edge.first <= byte && byte <= edge.last ? edge : Edge{};
        }
        for (const Edge edge : edges) {
            if (edge.first <= byte && byte <= edge.last) {
                return edge;
            }
        }
        return {};
    }
};

class RegexPool {
public:
    explicit RegexPool(Budget &budget);

    Regex byte_range(uint8_t first, uint8_t last);
    Regex bytes(std::string_view text);
    Regex concat(Regex head, Regex tail);
    Regex sequence(std::span<const Regex> parts);
    Regex sequence(std::initializer_list<Regex> parts) { return sequence(std::span(parts)); }
    Regex choice(std::span<const Regex> options);
    Regex either(Regex a, Regex b);
    Regex repeat(Regex part, uint32_t min, uint32_t max = unbounded);
    Regex both(Regex a, Regex b);
    Regex minus(Regex a, Regex b);

    // Matches the texts of `part` that have no shorter one as a prefix.
    Regex shortest(Regex part);

    // Keeps those of `texts` that consist of `min` to `max` units. All of them must consist of
    // units.
    Regex with_length(Regex texts, Regex unit, uint32_t min, uint32_t max);

    // Matches decimal numbers that are a multiple of divisor / 10^decimals. It does not check their
    // form, so it is of use only in `both`.
    Regex multiple_of(uint32_t divisor, uint32_t decimals);

    // Copies an expression from another pool. `copies` remembers what was copied before.
    Regex import(const RegexPool &source, Regex regex, std::vector<Regex> &copies);

    bool matches_empty(Regex regex) const { return nodes_[regex].matches_empty; }
    bool matches(Regex regex, std::string_view text);
    std::span<const Edge> edges(Regex regex);
    Transitions transitions(Regex regex);

    // An expression such as x{0,255} has a state for each count, and all act like x* for a while.
    struct Relaxed {
        Regex regex = nothing;
        uint32_t horizon =
            0; // Within this many bytes, it allows and accepts what the original does.
    };
    // From this minimum on, x{36} acts like an endless row of x. That is the one state which can
    // never be finished, so it serves only for comparison.
    static constexpr uint32_t smallest_relaxed_min = 8;
    Relaxed relaxed(Regex regex) {
        return nodes_[regex].has_counter ? relax(regex, 0) : Relaxed{regex, unbounded};
    }

    void reserve(size_t bytes) { nodes_.reserve(bytes / sizeof(Node)); }
    size_t memory_bytes() const;

private:
    enum class Kind : uint8_t {
        no_text,
        no_bytes,
        range,    // a to b
        concat,   // a, then b
        choice,   // b operands, from operands_[a]
        repeat,   // a, b to c times
        shortest, // of a
        // The kinds from here on are filters, which may match nothing although their operands do.
        both,     // a and b
        counted,  // a and b, where b only counts the units of a
        minus,    // a but not b
        multiple, // of a, with the remainder b; c is twice the decimals left, plus 1 after the
                  // point
    };
    enum class Liveness : uint8_t { unknown, alive, dead };
    enum class Progress : uint8_t { none, untrimmed, done }; // of a node's edges

    struct Node {
        Kind kind = Kind::no_text;
        uint32_t a = 0;
        uint32_t b = 0;
        uint32_t c = 0;
        bool matches_empty = false;
        bool has_counter = false;
        Liveness liveness = Liveness::alive;
        Progress progress = Progress::none;
        uint16_t depth = 0;
        uint16_t edge_count = 0;
        uint32_t min_bytes = 0;  // of a match; for a filter, an estimate
        uint32_t max_to_end = 0; // The shortest way to finish any prefix is no longer than this.
        Relaxed relaxed;
        const Edge *edges = nullptr;
        const uint8_t *index = nullptr;
    };

    // regex.cpp
    Regex intern(Kind kind, uint32_t a, uint32_t b = 0, uint32_t c = 0);
    Regex add(Node node, uint64_t hash);
    void describe(Node &node) const;
    void drop_covered_tails(std::vector<Regex> &sorted);
    Regex filter(Kind kind, Regex a, Regex b);
    std::vector<Regex> operands(Regex regex) const;

    // regex_automaton.cpp
    void keep_edges(Regex regex, std::span<const Edge> edges, Progress progress);
    std::span<const Edge> untrimmed_edges(Regex regex);
    void append(std::vector<Edge> &edges, int first, int last, Regex target) const;
    template <class Combine>
    std::vector<Edge> merge(std::span<const Edge> a, std::span<const Edge> b, Combine combine);
    std::vector<Edge> derive(Regex regex);
    std::vector<Edge> derive_choice(Regex regex);
    std::vector<Edge> derive_multiple(const Node &node);
    Regex if_alive(Regex regex);
    Relaxed relax(Regex regex, int depth);

    Budget &budget_;
    std::vector<Node> nodes_;
    std::vector<Regex> operands_;
    InternTable table_;
    Arena arena_;
};

} // namespace backplane::grammar
