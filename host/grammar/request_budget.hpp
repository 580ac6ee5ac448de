// The work that grammars may do for all the answers of one request.
#pragma once

#include <mutex>

#include "limits.hpp"

namespace backplane::grammar {

// Every step of the model waits for all masks, so a costly grammar holds up other requests too.
// Each kind of work has a reserve, which tokens fill up again by a little. Any thread may use it.
class RequestBudget {
public:
    // Throws std::invalid_argument once the answers have taken more steps than they were given.
    void check() {
        const std::scoped_lock lock(mutex_);
        if (parser_steps_ < 0 || lexer_steps_ < 0) {
            throw std::invalid_argument(
                "following the grammar takes more steps than the limit for one request; make it "
                "simpler or less ambiguous, or ask for fewer choices");
        }
    }

    void charge_steps(int64_t parser_steps, int64_t lexer_steps) {
        const std::scoped_lock lock(mutex_);
        parser_steps_ -= parser_steps;
        lexer_steps_ -= lexer_steps;
    }

    // Throws std::invalid_argument if there is no room for them.
    void take_items(size_t count) {
        const std::scoped_lock lock(mutex_);
        items_ -= static_cast<int64_t>(count);
        if (items_ < 0) {
            throw std::invalid_argument(
                "the grammar's parser needs more items than the limit for one request; make it "
                "less ambiguous, or ask for fewer choices");
        }
    }

    // One of the answers has grown to `length` tokens.
    void add_token(size_t length) {
        const std::scoped_lock lock(mutex_);
        parser_steps_ = parser_allowance.after_token(parser_steps_);
        items_ = item_allowance.after_token(items_);
        if (length > longest_) {
            longest_ = length;
            lexer_steps_ += lexer_steps_for_new_state;
        }
        lexer_steps_ = lexer_allowance.after_token(lexer_steps_);
    }

private:
    std::mutex mutex_;
    int64_t parser_steps_ = parser_allowance.reserve;
    int64_t lexer_steps_ = lexer_allowance.reserve;
    int64_t items_ = item_allowance.reserve;
    size_t longest_ = 0;
};

} // namespace backplane::grammar
