// The tokens that are text, arranged by their bytes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace backplane::grammar {

class TokenTrie {
public:
    using Node = uint32_t;
    static constexpr Node root = 0;

    // A longer token is never allowed. This bounds the depth of every walk.
    static constexpr size_t max_token_bytes = 1024;

    // A node's children are consecutive, and in the order of their bytes.
    struct Branch {
        Node first_child = 0;
        uint16_t child_count = 0;
        uint16_t height = 0;      // the most bytes that a token has beyond this node
        uint32_t first_token = 0; // in `tokens_`
    };

    // `pieces` has the bytes of each token, and none for a token that is no text.
    explicit TokenTrie(std::span<const std::string> pieces);

    size_t mask_words() const { return mask_words_; }
    const Branch &branch(Node node) const { return branches_[node]; }
    const uint8_t *bytes() const { return bytes_.data(); } // the byte that leads to each node

    // Several tokens may have the same bytes.
    std::span<const int32_t> tokens_at(Node node) const {
        return {tokens_.data() + branches_[node].first_token,
                tokens_.data() + branches_[node + 1].first_token};
    }

    // Counts the tokens that begin with a byte from `first` to `last`.
    size_t count_beginning_with(uint8_t first, uint8_t last) const {
        return count_below_[last + 1] - count_below_[first];
    }

    size_t token_count() const { return tokens_.size(); }

private:
    void add_children(Node node, std::span<const int32_t> ids, size_t depth,
                      std::span<const std::string> pieces);

    size_t mask_words_;
    std::vector<Branch> branches_; // with one more at the end
    std::vector<uint8_t> bytes_;
    std::vector<int32_t> tokens_;
    std::vector<uint32_t> count_below_ = std::vector<uint32_t>(257); // by the first byte
};

} // namespace backplane::grammar
