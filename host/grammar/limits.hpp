// The limits of grammars, which docs/grammars.md states.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include <fmt/core.h>

namespace backplane::grammar {

constexpr size_t max_source_bytes = size_t{4} << 20;
constexpr size_t max_nesting = 200;       // of brackets, and of references that consume no text
constexpr size_t max_regex_depth = 1000;  // which bounds the stack while a derivative is taken
constexpr size_t max_alternatives = 1024; // the forms of object or array that one value may take

// A step is some tens of nanoseconds or some ten bytes. Counting steps rather than time means that
// a grammar which works on one machine works on all.
constexpr int64_t max_compile_steps = 30'000'000;
constexpr int64_t max_token_steps = 20'000'000; // for one mask, or to move on by one token

// The answers of one request share these.
struct Allowance {
    // Nothing is saved up beyond the reserve, so a long cheap text buys no long stall.
    int64_t after_token(int64_t left) const { return std::min(left + for_token, reserve); }

    int64_t reserve;
    int64_t for_token;
};
constexpr Allowance parser_allowance = {20'000'000, 5'000};
constexpr Allowance lexer_allowance = {100'000'000, 10'000};
constexpr Allowance item_allowance = {16'000'000, 500};

// A pattern may reach a new state with every token, which takes a walk through the vocabulary. All
// answers share what is found, so only the tokens of the longest one add this.
constexpr int64_t lexer_steps_for_new_state = 500'000;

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

    int64_t spent() const { return steps_ - left_; }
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
