#include "token_limit.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "vocabulary.hpp"

namespace backplane {
namespace {

// The largest vocabularies have about two million different substrings, so few bits are shared.
constexpr int substring_hash_bits = 25;

// Longer substrings are not recorded, which keeps the work linear in the size of the vocabulary.
constexpr size_t max_substring_bytes = 64;

// Returns the slot of a string, given the hash of all but its last byte.
size_t extend_hash(uint64_t &hash, char byte) {
    hash = (hash + static_cast<uint8_t>(byte) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
    return hash >> (64 - substring_hash_bits);
}

} // namespace

PromptTooLong::PromptTooLong(std::optional<size_t> token_count, size_t context_length)
    : std::invalid_argument(fmt::format(
          "the prompt is too long: it has {} tokens, and the maximum context length is {} tokens; "
          "shorten it, or raise --ctx-size",
          token_count ? std::to_string(*token_count) : fmt::format("more than {}", context_length),
          context_length)),
      tokens(token_count), context(context_length) {}

void check_fits(size_t token_count, size_t context) {
    if (token_count > context) {
        throw PromptTooLong(token_count, context);
    }
}

TokenCountBound::TokenCountBound(const Vocabulary &vocabulary)
    : is_in_a_token_(size_t{1} << substring_hash_bits) {
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
        const std::string_view token = vocabulary.text(id);
        longest_token_ = std::max(longest_token_, token.size());
        for (size_t start = 0; start < token.size(); ++start) {
            uint64_t hash = 0;
            for (const char byte : token.substr(start, max_substring_bytes)) {
                is_in_a_token_[extend_hash(hash, byte)] = true;
            }
        }
    }
}

// Each cut goes as far as any token could reach from there, so no tokenization is ever ahead of it.
// A hash that collides only makes a cut longer.
size_t TokenCountBound::min_tokens(std::string_view word) const {
    size_t count = 0;
    for (; !word.empty(); ++count) {
        const size_t most = std::min(word.size(), max_substring_bytes);
        size_t length = 0;
        for (uint64_t hash = 0; length < most && is_in_a_token_[extend_hash(hash, word[length])];) {
            ++length;
        }
        length = length == max_substring_bytes ? std::max(length, longest_token_) : length;
        word.remove_prefix(std::clamp<size_t>(length, 1, word.size()));
    }
    return count;
}

} // namespace backplane
