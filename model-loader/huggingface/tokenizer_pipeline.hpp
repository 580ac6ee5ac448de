// Matches the steps that a tokenizer.json spells out with the few kinds that GGUF can name.
#pragma once

#include <optional>

#include "json_file.hpp"
#include "pre_tokenizers.hpp"

namespace backplane::huggingface {

struct Pipeline {
    const PreTokenizer *byte_level = nullptr; // null for SentencePiece
    bool adds_space = false;                  // before the text
    std::optional<uint32_t> leading_token;    // around every text
    std::optional<uint32_t> trailing_token;
};

// Refuses, by name, any step that the match would lose.
Pipeline recognize_pipeline(const JsonNode &tokenizer);

} // namespace backplane::huggingface
