// SentencePiece's BPE: neighbours join when together they spell a token, the best score first. A
// character that is no token falls back to its bytes. Gemma 4's files and every tokenizer.json give
// a list of merges in the place of the scores.
#include <array>
#include <bitset>

#include <fmt/core.h>

#include "pair_merger.hpp"
#include "subword_model.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

std::vector<TextStep> steps_of(const Metadata &metadata, bool usually_adds_space) {
    if (auto steps = find_text_steps(metadata)) {
        return *std::move(steps);
    }
    std::vector<TextStep> steps = {{TextStep::Kind::replace, " ", std::string(space_mark)}};
    if (metadata.find<bool>("tokenizer.ggml.add_space_prefix").value_or(usually_adds_space)) {
        steps.push_back({.kind = TextStep::Kind::prepend, .text = std::string(space_mark)});
    }
    return steps;
}

class SentencePiece final : public SubwordModel {
public:
    SentencePiece(const Metadata &metadata, const Vocabulary &vocabulary)
        : vocabulary_(vocabulary),
          is_gemma4_(metadata.get<std::string>("tokenizer.ggml.model") == "gemma4"),
          splitter_(steps_of(metadata, !is_gemma4_)),
          scores_(metadata.find_array<float>("tokenizer.ggml.scores")
                      .value_or(std::vector<float>(static_cast<size_t>(vocabulary.size())))),
          unknown_(vocabulary.special_id(metadata, "tokenizer.ggml.unknown_token_id", 0)) {
        vocabulary.check_length("tokenizer.ggml.scores", scores_.size());
        if (is_gemma4_ || metadata.contains(text_steps_key)) {
            merges_.emplace(metadata.get_strings("tokenizer.ggml.merges"));
        }
        for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
            byte_tokens_[byte] = vocabulary.find(fmt::format("<0x{:02X}>", byte));
        }
        for (int32_t id = 0; id < vocabulary.size(); ++id) {
            const std::string_view text = vocabulary.text(id);
            for (size_t position = 1; position < text.size(); ++position) {
                occurs_in_a_token_.set(byte_pair_at(text, position));
            }
        }
    }

    void encode(Stretch stretch, const WordSplitter::Visitor &check,
                std::vector<int32_t> &tokens) const override {
        PairMerger merger(rank());
        splitter_.split(stretch, [&](std::string_view rest) {
            while (!rest.empty()) {
                const std::string_view word = first_word(rest);
                check(word);
                for (const std::string_view symbol : merger.merge(word)) {
                    append_symbol(symbol, tokens);
                }
                rest.remove_prefix(word.size());
            }
        });
    }

    void encode_spelling(std::string_view spelling, std::vector<int32_t> &tokens) const override {
        PairMerger merger(rank());
        for (const std::string_view symbol : merger.merge(spelling)) {
            append_symbol(symbol, tokens);
        }
    }

    std::string decode(std::string_view spelling) const override {
        return replace_all(spelling, space_mark, " ");
    }

    std::optional<int32_t> unknown() const override { return unknown_; }

    Defaults defaults() const override {
        return is_gemma4_ ? Defaults{.adds_bos = true, .bos = 2, .eos = 1}
                          : Defaults{.adds_bos = true, .bos = 1, .eos = 2};
    }

private:
    PairMerger::Rank rank() const {
        return merges_ ? rank_in(*merges_) : std::bind_front(&SentencePiece::rank_by_score, this);
    }

    // SentencePiece knows no words. But nothing can join across two bytes that no token has side
    // by side, so cutting there changes no result and keeps the time linear.
    std::string_view first_word(std::string_view text) const {
        size_t end = 0;
        do {
            end += first_character(text.substr(end)).length;
        } while (end < text.size() && occurs_in_a_token_[byte_pair_at(text, end)]);
        return text.substr(0, end);
    }

    std::optional<int32_t> find_mergeable(std::string_view text) const {
        const auto id = vocabulary_.find(text);
        const bool is_mergeable = id && (vocabulary_.type(*id) == TokenType::normal ||
                                         vocabulary_.type(*id) == TokenType::user_defined);
        return is_mergeable ? id : std::nullopt;
    }

    std::optional<float> rank_by_score(std::string_view left, std::string_view right) const {
        const auto id = find_mergeable({left.data(), left.size() + right.size()});
        return id ? std::optional(-scores_[static_cast<size_t>(*id)]) : std::nullopt;
    }

    void append_symbol(std::string_view symbol, std::vector<int32_t> &tokens) const {
        if (const auto id = find_mergeable(symbol)) {
            tokens.push_back(*id);
            return;
        }
        // A list of merges can lead to a control token, which Tokenizer then takes apart.
        if (const auto id = vocabulary_.find(symbol, TokenType::control);
            id && first_character(symbol).length < symbol.size()) {
            tokens.push_back(*id);
            return;
        }
        for (const char byte : symbol) {
            if (const auto id = byte_tokens_[static_cast<uint8_t>(byte)]) {
                tokens.push_back(*id);
            } else if (unknown_ && (tokens.empty() || tokens.back() != *unknown_)) {
                tokens.push_back(*unknown_); // one stands for a whole run
            }
        }
    }

    const Vocabulary &vocabulary_;
    bool is_gemma4_;
    WordSplitter splitter_;
    std::vector<float> scores_;
    std::optional<StringIndex> merges_;
    std::optional<int32_t> unknown_;
    std::array<std::optional<int32_t>, 256> byte_tokens_;
    std::bitset<1 << 16> occurs_in_a_token_; // by byte_pair_at()
};

} // namespace

std::unique_ptr<SubwordModel> make_sentencepiece(const Metadata &metadata,
                                                 const Vocabulary &vocabulary) {
    return std::make_unique<SentencePiece>(metadata, vocabulary);
}

} // namespace backplane
