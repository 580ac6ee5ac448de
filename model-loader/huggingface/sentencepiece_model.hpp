// Reads SentencePiece's own file, tokenizer.model, which is a protocol buffer.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "string_list.hpp"
#include "token_spelling.hpp"

namespace backplane::huggingface {

struct SentencePieceModel {
    struct Piece {
        std::string text;
        float score = 0;
        TokenType type = TokenType::normal;
    };

    // Refuses, by name, any setting that it cannot honour, and a file of more than `max_pieces`.
    SentencePieceModel(const std::filesystem::path &path, size_t max_pieces);

    // Returns every way to join two pieces into a third, as "left right", the best score first.
    StringList merges() const;

    std::vector<Piece> pieces; // by id
    bool adds_space = true;
};

} // namespace backplane::huggingface
