// Puts the stages that a tokenizer.json spells out into our terms.
#pragma once

#include <optional>
#include <vector>

#include "json_file.hpp"
#include "text_steps.hpp"

namespace backplane::huggingface {

enum class Subwords { bpe, unigram, wordpiece };

struct Pipeline {
    Subwords subwords = Subwords::bpe;
    std::vector<TextStep> steps;
    bool is_byte_level = false;            // else it is of SentencePiece's kind
    std::optional<bool> ignores_merges;    // for a word that is a token
    std::optional<uint32_t> leading_token; // around every text
    std::optional<uint32_t> trailing_token;
    Metadata keys; // for the settings that are no steps

    // Returns whether a space is put before the text.
    bool adds_space() const;
    void set_adds_space(bool wanted);
};

// Refuses, by name, any step that it cannot honour.
Pipeline translate_pipeline(const JsonNode &tokenizer);

} // namespace backplane::huggingface
