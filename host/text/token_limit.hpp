// Tells that a text has too many tokens, at a fraction of the cost of finding them.
#pragma once

#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace backplane {

class Vocabulary;

struct PromptTooLong : std::invalid_argument {
    PromptTooLong(std::optional<size_t> token_count, size_t context_length);

    std::optional<size_t> tokens; // is unset if the text was far too long to be worth counting
    size_t context;
};

// Throws PromptTooLong unless a prompt of so many tokens fits.
void check_fits(size_t token_count, size_t context);

// Merging a word takes some forty bytes of memory for each of its own, and a word can be as long as
// the text. This bounds the number of its tokens in one pass and no memory.
class TokenCountBound {
public:
    explicit TokenCountBound(const Vocabulary &vocabulary);

    // `word` is spelled as the vocabulary's tokens are. It has at least this many of them.
    size_t min_tokens(std::string_view word) const;

private:
    std::vector<bool> is_in_a_token_; // by the hash of a string
    size_t longest_token_ = 0;
};

} // namespace backplane
