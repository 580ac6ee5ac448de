// The limits of grammars, which docs/grammars.md states.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include <fmt/core.h>

namespace backplane::grammar {

constexpr size_t max_source_bytes = size_t{4} << 20;
constexpr size_t max_nesting = 200;       // of brackets, and of references that consume no text
constexpr size_t max_regex_depth = 1000;  // which bounds the stack while a derivative is taken
constexpr size_t max_alternatives = 1024; // the forms of object or array that one value may take
constexpr size_t max_chart_items = size_t{1} << 24; // for one answer

// A step is some tens of nanoseconds or some ten bytes. Counting steps rather than time means that
// a grammar which works on one machine works on all.
constexpr int64_t max_compile_steps = 30'000'000;
constexpr int64_t max_token_steps = 20'000'000; // for one mask, or to move on by one token

// What is kept for later answers is dropped beyond these sizes.
constexpr size_t max_lexer_bytes = size_t{64} << 20;
constexpr size_t max_kept_grammar_bytes = size_t{64} << 20;
constexpr size_t max_kept_grammars = 256;

constexpr uint32_t unbounded = UINT32_MAX; // as the upper limit of a count

class Budget {
public:
    explicit Budget(int64_t steps) : steps_(steps), left_(steps) {}

    void spend(size_t steps) {
        left_ -= static_cast<int64_t>(steps);
        if (left_ < 0) {
            throw std::invalid_argument(
                fmt::format("the grammar takes more than the limit of {} million steps; make it "
                            "smaller or less ambiguous",
                            steps_ / 1'000'000));
        }
    }

    void renew() { left_ = steps_; }

private:
    int64_t steps_;
    int64_t left_;
};

inline void check_nesting(size_t depth) {
    if (depth > max_nesting) {
        throw std::invalid_argument(
            fmt::format("the grammar is nested more than the limit of {} levels deep; flatten it",
                        max_nesting));
    }
}

// Counts one level of a recursion for as long as it lives.
class Nesting {
public:
    explicit Nesting(size_t &depth) : depth_(depth) { ++depth_; }
    ~Nesting() { --depth_; }
    Nesting(const Nesting &) = delete;
    Nesting &operator=(const Nesting &) = delete;

    bool is_too_deep() const { return depth_ > max_nesting; }

    void check() const { check_nesting(depth_); }

private:
    size_t &depth_;
};

} // namespace backplane::grammar
