// Runs a tokenizer's steps on text, and so turns it into the words that are merged.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "character_map.hpp"
#include "pattern.hpp"
#include "text_steps.hpp"

namespace backplane {

// Text between two special tokens.
struct Stretch {
    std::string_view text;
    bool is_first = true; // nothing of the whole text lies before it
};

class WordSplitter {
public:
    using Visitor = std::function<void(std::string_view word)>;

    explicit WordSplitter(std::vector<TextStep> steps, CharacterMap character_map = {});

    // No word is empty. No step changes a byte that is not valid UTF-8, other than to spell it,
    // and those that cut make it a word by itself.
    void split(Stretch stretch, const Visitor &visit) const;

private:
    class Run;

    std::vector<TextStep> steps_;
    CharacterMap character_map_;
    std::vector<std::optional<Pattern>> patterns_; // one for each step
};

} // namespace backplane
