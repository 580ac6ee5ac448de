#include "prefix_trie.hpp"

#include <algorithm>
#include <queue>

namespace backplane {

PrefixTrie::PrefixTrie(const Vocabulary &vocabulary) : labels_(1, '\0') {
    std::vector<std::pair<std::string_view, int32_t>> tokens;
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
        if (vocabulary.type(id) == TokenType::normal ||
            vocabulary.type(id) == TokenType::user_defined) {
            tokens.emplace_back(vocabulary.text(id), id);
        }
    }
    std::ranges::sort(tokens);

    // A node stands for a run of the sorted tokens, which agree in their first `depth` bytes.
    struct Run {
        size_t first;
        size_t end;
        size_t depth;
    };
    std::queue<Run> runs;
    for (runs.push({0, tokens.size(), 0}); !runs.empty(); runs.pop()) {
        const Run run = runs.front();
        Node node{static_cast<uint32_t>(labels_.size()), -1};
        size_t next = run.first;
        for (; next < run.end && tokens[next].first.size() == run.depth; ++next) {
            node.token = tokens[next].second;
        }
        nodes_.push_back(node);
        while (next < run.end) {
            const size_t first = next;
            labels_ += tokens[first].first[run.depth];
            while (next < run.end && tokens[next].first[run.depth] == labels_.back()) {
                ++next;
            }
            runs.push({first, next, run.depth + 1});
        }
    }
    nodes_.push_back({static_cast<uint32_t>(labels_.size()), -1});
}

} // namespace backplane
