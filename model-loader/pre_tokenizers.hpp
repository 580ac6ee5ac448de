// The ways in which byte-level BPE vocabularies cut text into words before they merge.
//
// A GGUF file names one in tokenizer.ggml.pre, and a tokenizer.json spells out its patterns. This
// one table serves to recognize the latter and to run the former.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace backplane {

struct PreTokenizer {
    std::vector<std::string_view> names;    // the first is the one that converters write
    std::vector<std::string_view> patterns; // each cuts the pieces that the one before left
    bool keeps_known_words = false;         // a word that is a token skips the merges
    bool adds_bos = false;                  // where the model does not say
};

// What tokenizer.json calls ByteLevel with use_regex, and Digits with individual_digits.
constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view digit_pattern = R"(\p{N})";

std::span<const PreTokenizer> known_pre_tokenizers();

// Throws for an unknown name.
const PreTokenizer &pre_tokenizer_named(std::string_view name);

} // namespace backplane
