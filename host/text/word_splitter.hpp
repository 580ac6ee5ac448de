// Cuts text into words by a pre-tokenizer's patterns.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace backplane {

class WordSplitter {
public:
    using Visitor = std::function<void(std::string_view word)>;

    explicit WordSplitter(std::span<const std::string_view> patterns);
    ~WordSplitter();

    // The words, joined, are the text. A byte that is not valid UTF-8 is a word by itself.
    void split(std::string_view text, const Visitor &visit) const;

private:
    class Pattern;

    void split_valid(std::string_view text, size_t stage, const Visitor &visit) const;

    std::vector<Pattern> patterns_;
};

} // namespace backplane
