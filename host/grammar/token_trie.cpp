#include "token_trie.hpp"

#include <algorithm>
#include <numeric>

namespace backplane::grammar {

TokenTrie::TokenTrie(std::span<const std::string> pieces) : mask_words_((pieces.size() + 31) / 32) {
    std::vector<int32_t> ids;
    for (size_t id = 0; id < pieces.size(); ++id) {
        if (!pieces[id].empty() && pieces[id].size() <= max_token_bytes) {
            ids.push_back(static_cast<int32_t>(id));
            ++count_below_[static_cast<uint8_t>(pieces[id][0]) + 1];
        }
    }
    std::partial_sum(count_below_.begin(), count_below_.end(), count_below_.begin());
    std::ranges::sort(ids, [&](int32_t a, int32_t b) { return pieces[a] < pieces[b]; });

    branches_.emplace_back();
    bytes_.push_back(0);
    add_children(root, ids, 0, pieces);
    branches_.push_back({.first_token = static_cast<uint32_t>(tokens_.size())});
}

// `ids` are the tokens that go on beyond `node`, whose bytes are their first `depth`.
void TokenTrie::add_children(Node node, std::span<const int32_t> ids, size_t depth,
                             std::span<const std::string> pieces) {
    const auto first_child = static_cast<Node>(branches_.size());
    std::vector<std::span<const int32_t>> longer; // for each child
    for (size_t index = 0; index < ids.size();) {
        const char byte = pieces[ids[index]][depth];
        const auto has_byte = [&] {
            return index < ids.size() && pieces[ids[index]][depth] == byte;
        };
        branches_.push_back({.first_token = static_cast<uint32_t>(tokens_.size())});
        bytes_.push_back(static_cast<uint8_t>(byte));
        while (has_byte() && pieces[ids[index]].size() == depth + 1) {
            tokens_.push_back(ids[index++]);
        }
        const size_t first = index;
        while (has_byte()) {
            ++index;
        }
        longer.push_back(ids.subspan(first, index - first));
    }
    int height = 0;
    for (Node offset = 0; offset < longer.size(); ++offset) {
        add_children(first_child + offset, longer[offset], depth + 1, pieces);
        height = std::max(height, branches_[first_child + offset].height + 1);
    }
    branches_[node].first_child = first_child;
    branches_[node].child_count = static_cast<uint16_t>(longer.size());
    branches_[node].height = static_cast<uint16_t>(height);
}

} // namespace backplane::grammar
