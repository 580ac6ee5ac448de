// SentencePiece's Unigram model (Kudo, 2018): of all the ways to cut a word into tokens, it takes
// the one whose scores have the greatest sum.
#include <algorithm>
#include <utility>

#include "prefix_trie.hpp"
#include "subword_model.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

// A character that is no token scores this much less than the worst token.
constexpr double unknown_penalty = 10;

std::vector<TextStep> unigram_steps(const Metadata &metadata) {
    if (auto steps = find_text_steps(metadata)) {
        return *std::move(steps);
    }
    const std::string mark(space_mark);
    std::vector<TextStep> steps;
    if (metadata.contains(character_map_key)) {
        steps.push_back({TextStep::Kind::map_characters});
    }
    if (metadata.find<bool>("tokenizer.ggml.add_space_prefix").value_or(true)) {
        steps.push_back({TextStep::Kind::remove, R"(\s+)"});
        steps.push_back({.kind = TextStep::Kind::prefix, .text = mark});
    } else {
        steps.push_back({TextStep::Kind::replace, R"(\s+)", mark});
    }
    return steps;
}

class Unigram final : public SubwordModel {
public:
    Unigram(const Metadata &metadata, const Vocabulary &vocabulary)
        : vocabulary_(vocabulary), trie_(vocabulary),
          splitter_(unigram_steps(metadata), CharacterMap(metadata)),
          scores_(
              metadata.find_array<float>("tokenizer.ggml.scores").value_or(std::vector<float>())),
          unknown_(vocabulary.special_id(metadata, "tokenizer.ggml.unknown_token_id",
                                         vocabulary.find("<unk>"))) {
        vocabulary.check_length("tokenizer.ggml.scores", scores_.size());
        for (int32_t id = 0; id < vocabulary.size(); ++id) {
            if (vocabulary.type(id) == TokenType::normal) {
                unknown_score_ =
                    std::min(unknown_score_, scores_[static_cast<size_t>(id)] - unknown_penalty);
            }
        }
    }

    void encode(Stretch stretch, const WordSplitter::Visitor &check,
                std::vector<int32_t> &tokens) const override {
        std::vector<Path> paths;
        splitter_.split(stretch,
                        [&](std::string_view word) { append_word(word, check, paths, tokens); });
    }

    void encode_spelling(std::string_view spelling, std::vector<int32_t> &tokens) const override {
        std::vector<Path> paths;
        append_word(spelling, [](std::string_view) {}, paths, tokens);
    }

    std::string decode(std::string_view spelling) const override {
        return replace_all(spelling, space_mark, " ");
    }

    std::optional<int32_t> unknown() const override { return unknown_; }

    Defaults defaults() const override {
        return {.adds_eos = true, .bos = vocabulary_.find("<s>"), .eos = vocabulary_.find("</s>")};
    }

private:
    static constexpr int32_t no_token = -1;

    // The best way that is known to cut the text up to some byte.
    struct Path {
        double score = 0;
        int32_t last_token = no_token;
        uint32_t last_length = 0; // 0 while no way is known
    };

    // All ways meet at a byte that no token reaches across. The text before it is settled there, so
    // the memory depends on the longest run of overlapping tokens and not on the word.
    void append_word(std::string_view word, const WordSplitter::Visitor &check,
                     std::vector<Path> &paths, std::vector<int32_t> &tokens) const {
        constexpr size_t checked_run = 1 << 20;
        const size_t word_start = tokens.size();
        paths.assign(1, {});
        for (size_t at = 0, next_check = checked_run; at < word.size();) {
            const double score = paths[at].score;
            const auto offer = [&](size_t length, int32_t id, double gain) {
                paths.resize(std::max(paths.size(), at + length + 1));
                if (Path &path = paths[at + length];
                    path.last_length == 0 || score + gain > path.score) {
                    path = {score + gain, id, static_cast<uint32_t>(length)};
                }
            };
            const size_t character = first_character(word.substr(at)).length;
            bool is_known = false;
            trie_.for_each_prefix(word.substr(at), [&](size_t length, int32_t id) {
                if (at + length == word.size() || starts_character(word, at + length)) {
                    offer(length, id, scores_[static_cast<size_t>(id)]);
                    is_known |= length == character;
                }
            });
            if (!is_known) {
                offer(character, no_token, unknown_score_);
            }
            at += character;
            if (at + 1 == paths.size()) {
                append_path(paths, word_start, tokens);
                check({});
                word.remove_prefix(std::exchange(at, 0));
                paths.assign(1, {});
            } else if (at >= next_check) {
                check(word.substr(0, at));
                next_check *= 2;
            }
        }
    }

    // A damaged vocabulary may have tokens that end within a character.
    static bool starts_character(std::string_view text, size_t at) {
        return (static_cast<uint8_t>(text[at]) & 0xc0) != 0x80;
    }

    // One unknown token stands for a whole run within a word.
    void append_path(const std::vector<Path> &paths, size_t word_start,
                     std::vector<int32_t> &tokens) const {
        const auto start = std::ssize(tokens);
        for (size_t end = paths.size() - 1; end != 0; end -= paths[end].last_length) {
            if (const int32_t id = paths[end].last_token; id != no_token || unknown_) {
                tokens.push_back(id != no_token ? id : *unknown_);
            }
        }
        std::reverse(tokens.begin() + start, tokens.end());
        const auto from =
            tokens.begin() + start - (static_cast<size_t>(start) > word_start ? 1 : 0);
        tokens.erase(std::unique(from, tokens.end(),
                                 [&](int32_t a, int32_t b) { return a == unknown_ && a == b; }),
                     tokens.end());
    }

    const Vocabulary &vocabulary_;
    PrefixTrie trie_;
    WordSplitter splitter_;
    std::vector<float> scores_;
    std::optional<int32_t> unknown_;
    double unknown_score_ = -unknown_penalty;
};

} // namespace

std::unique_ptr<SubwordModel> make_unigram(const Metadata &metadata, const Vocabulary &vocabulary) {
    return std::make_unique<Unigram>(metadata, vocabulary);
}

} // namespace backplane
