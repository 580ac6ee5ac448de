#include "part.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "token_spelling.hpp"

namespace backplane::legacy {
namespace {

constexpr uint32_t first_byte = 3;
constexpr uint32_t first_word = first_byte + 256;

struct Token {
    std::string spelling;
    TokenType type;
};

// The files hold what a token prints, so only its place tells the special ones and the bytes.
Token token_of(uint32_t id, std::string_view text) {
    if (id < first_byte) {
        return {std::array{"<unk>", "<s>", "</s>"}[id],
                id == 0 ? TokenType::unknown : TokenType::control};
    }
    // The first converter wrote U+FFFD for the bytes that are no character.
    if (id < first_word && (text.size() == 1 || text == "\ufffd")) {
        return {fmt::format("<0x{:02X}>", id - first_byte), TokenType::byte};
    }
    if (text.empty()) {
        return {fmt::format("[PAD{}]", id), TokenType::unused};
    }
    return {replace_all(text, " ", space_mark), TokenType::normal};
}

// SentencePiece numbers its tokens in the order in which they merge, so the ids give the scores
// back. LLaMA's runs of spaces are the exception: they merge last.
std::vector<float> rebuilt_scores(const StringList &tokens) {
    std::vector<float> scores(tokens.size());
    for (size_t id = first_word; id < scores.size(); ++id) {
        const bool is_blank = tokens[id].find_first_not_of(' ') == std::string_view::npos;
        scores[id] = is_blank ? -1e9f : -static_cast<float>(id - first_word);
    }
    return scores;
}

} // namespace

void translate_vocabulary(const Header &header, Metadata &metadata) {
    StringList spellings;
    std::vector<int32_t> types;
    for (uint32_t id = 0; id < header.tokens.size(); ++id) {
        const Token token = token_of(id, header.tokens[id]);
        spellings.push_back(token.spelling);
        types.push_back(static_cast<int32_t>(token.type));
    }
    // A ggml file has none, and the files that were quantized from one have zeros.
    const bool has_scores = std::ranges::any_of(header.scores, [](float s) { return s != 0; });

    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", std::move(spellings));
    metadata.set("tokenizer.ggml.scores",
                 has_scores ? header.scores : rebuilt_scores(header.tokens));
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.unknown_token_id", uint32_t{0});
    metadata.set("tokenizer.ggml.bos_token_id", uint32_t{1});
    metadata.set("tokenizer.ggml.eos_token_id", uint32_t{2});
}

} // namespace backplane::legacy
