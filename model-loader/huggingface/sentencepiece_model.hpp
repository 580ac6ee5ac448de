// Reads SentencePiece's own file, tokenizer.model, which is a protocol buffer.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "string_list.hpp"
#include "token_spelling.hpp"

namespace backplane::huggingface {

constexpr size_t max_piece_bytes = 512;

// Returns every way to join two of the tokens into a third, as "left right", in the order of the
// tokens that they make. No token may be empty.
StringList merges_that_make(const std::vector<std::string_view> &tokens);

struct SentencePieceModel {
    struct Piece {
        std::string text;
        float score = 0;
        TokenType type = TokenType::normal;
    };

    // Refuses, by name, any setting that it cannot honour, and a file of more than `max_pieces`.
    SentencePieceModel(const std::filesystem::path &path, size_t max_pieces);

    // Returns the merges of the pieces, the best score first.
    StringList merges() const;

    std::vector<Piece> pieces; // by id
    bool adds_space = true;
};

} // namespace backplane::huggingface
