// Defines the ways in which byte-level BPE vocabularies cut text into words before they merge.
//
// A GGUF file names one in tokenizer.ggml.pre, and a tokenizer.json spells out its steps. This one
// table serves to run the former, and to find the name of the latter.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "text_steps.hpp"

namespace backplane {

struct PreTokenizer {
    std::vector<std::string_view> names;    // the first is the one that we write
    std::vector<std::string_view> patterns; // each cuts the pieces that the one before left
    bool composes = false;                  // text is put in NFC first
    bool keeps_known_words = false;         // a word that is a token skips the merges
    bool adds_bos = false;                  // where the model does not say

    std::vector<TextStep> steps() const;
};

// These are what tokenizer.json calls ByteLevel with use_regex, and Digits with individual_digits.
constexpr std::string_view gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view digit_pattern = R"(\p{N})";

std::span<const PreTokenizer> known_pre_tokenizers();

// Throws for an unknown name.
const PreTokenizer &pre_tokenizer_named(std::string_view name);

// Returns the one that cuts as these steps do, whether or not it composes, or else "default".
const PreTokenizer &pre_tokenizer_like(std::span<const TextStep> steps);

// Returns whether only our own keys say how the model's byte-level vocabulary cuts text.
bool has_nameless_pre_tokenizer(const Metadata &metadata);

} // namespace backplane
