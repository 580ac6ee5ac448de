// Defines what happens to text before it is merged into tokens: normalizers and pre-tokenizers, as
// one list.
//
// Each step turns a piece of text into any number of pieces, and hands them to the next.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "metadata.hpp"

namespace backplane {

constexpr size_t max_text_steps = 64;

struct TextStep {
    enum class Kind : uint8_t {
        nfc,
        nfd,
        nfkc,
        nfkd,
        lowercase,
        map_characters, // by the model's table, under character_map_key
        spell_bytes,    // as GPT-2 does: each byte becomes one visible character
        prepend,        // `text`
        prefix,         // the same, unless the piece starts with it
        prefix_first,   // and only at the start of the whole text
        replace,        // each match of `pattern` by `text`
        isolate,        // cuts before and after each match
        cut_before,
        cut_after,
        remove, // keeps what lies between the matches
        keep,   // keeps the matches
    };

    Kind kind;
    std::string pattern; // a regular expression, in the dialect of tokenizer.json
    std::string text;

    bool cuts() const { return kind >= Kind::isolate; }
    bool has_pattern() const { return cuts() || kind == Kind::replace; }
};

// GGUF can only name a pre-tokenizer, so what a tokenizer.json spells out has keys of our own.
constexpr std::string_view text_steps_key = "tokenizer.backplane.steps";
constexpr std::string_view ignore_merges_key = "tokenizer.backplane.ignore_merges";
constexpr std::string_view strip_left_key = "tokenizer.backplane.lstrip_token_ids";
constexpr std::string_view strip_right_key = "tokenizer.backplane.rstrip_token_ids";

// WordPiece has no steps, but these settings.
constexpr std::string_view lowercase_key = "tokenizer.ggml.normalizer.lowercase";
constexpr std::string_view strip_accents_key = "tokenizer.ggml.normalizer.strip_accents";
constexpr std::string_view split_ideographs_key = "tokenizer.backplane.split_ideographs";
constexpr std::string_view max_word_length_key = "tokenizer.backplane.max_word_length";

// This holds SentencePiece's table of replacements, as an array of bytes.
constexpr std::string_view character_map_key = "tokenizer.ggml.precompiled_charsmap";
void store_character_map(std::string_view bytes, Metadata &metadata);

// Stores three strings for each step: its kind, its pattern and its text.
void store_text_steps(const std::vector<TextStep> &steps, Metadata &metadata);
std::optional<std::vector<TextStep>> find_text_steps(const Metadata &metadata);

} // namespace backplane
