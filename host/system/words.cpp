#include "words.hpp"

#include <algorithm>

namespace backplane {
namespace {

// Counts the fewest insertions, deletions, replacements and swaps of neighbours that turn a into b.
size_t edit_distance(std::string_view a, std::string_view b) {
    std::vector distance(a.size() + 1, std::vector<size_t>(b.size() + 1));
    for (size_t i = 0; i <= a.size(); ++i) {
        for (size_t j = 0; j <= b.size(); ++j) {
            if (i == 0 || j == 0) {
                distance[i][j] = i + j;
                continue;
            }
            distance[i][j] = std::min({distance[i - 1][j] + 1, distance[i][j - 1] + 1,
                                       distance[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                distance[i][j] = std::min(distance[i][j], distance[i - 2][j - 2] + 1);
            }
        }
    }
    return distance[a.size()][b.size()];
}

} // namespace

std::vector<std::string> split_list(std::string_view text, char separator) {
    std::vector<std::string> entries;
    for (size_t start = 0; start < text.size();) {
        const size_t end = std::min(text.find(separator, start), text.size());
        if (end > start) {
            entries.emplace_back(text.substr(start, end - start));
        }
        start = end + 1;
    }
    return entries;
}

std::string lower_case(std::string_view text) {
    std::string lower(text);
    for (char &c : lower) {
        if (c >= 'A' && c <= 'Z') {
            c += 'a' - 'A';
        }
    }
    return lower;
}

std::string nearest_word(std::string_view word, std::span<const std::string> candidates) {
    std::string nearest;
    size_t limit = std::min<size_t>(word.size() / 3, 2) + 1; // any short word is near any other
    for (const std::string &candidate : candidates) {
        if (const size_t distance = edit_distance(word, candidate); distance < limit) {
            nearest = candidate;
            limit = distance;
        }
    }
    return nearest;
}

} // namespace backplane
