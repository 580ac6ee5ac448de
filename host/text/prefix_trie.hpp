// Finds all the tokens with which a text begins, in one pass over its bytes.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "vocabulary.hpp"

namespace backplane {

class PrefixTrie {
public:
    // It holds the normal and the user-defined tokens. Of equal ones it finds the last.
    explicit PrefixTrie(const Vocabulary &vocabulary);

    // Calls `visit(length, id)` for each, the shortest first.
    template <class Visitor>
    void for_each_prefix(std::string_view text, Visitor visit) const {
        size_t node = 0;
        for (size_t length = 1; length <= text.size(); ++length) {
            const uint32_t first = nodes_[node].first_child;
            const void *child = std::memchr(labels_.data() + first, text[length - 1],
                                            nodes_[node + 1].first_child - first);
            if (!child) {
                return;
            }
            node = static_cast<size_t>(static_cast<const char *>(child) - labels_.data());
            if (nodes_[node].token >= 0) {
                visit(length, nodes_[node].token);
            }
        }
    }

private:
    struct Node {
        uint32_t first_child;
        int32_t token; // -1 if none ends here
    };

    // Nodes are numbered level by level, so a node's children end where the next node's begin. One
    // more node at the end closes the last range.
    std::vector<Node> nodes_;
    std::string labels_; // the byte that leads to each node
};

} // namespace backplane
