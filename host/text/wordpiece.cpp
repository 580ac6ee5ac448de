// BERT's WordPiece: text is cleaned and cut at spaces and punctuation, and each word into the
// longest tokens that it begins with. GGUF spells a token that begins a word with SentencePiece's
// mark for a space, and one that continues a word without BERT's "##".
#include <algorithm>

#include "prefix_trie.hpp"
#include "subword_model.hpp"
#include "unicode_forms.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

enum class CharacterRole {
    dropped,
    space,
    letter, // or anything else that words are made of
    alone,  // a word by itself
};

// These are the blocks of ideographs as BERT's tokenizer lists them.
bool is_ideograph(int32_t point) {
    constexpr std::pair<int32_t, int32_t> blocks[] = {
        {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},  {0x20000, 0x2a6df},
        {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f}};
    return std::ranges::any_of(
        blocks, [&](const auto &block) { return point >= block.first && point <= block.second; });
}

// All of ASCII's symbols count as punctuation.
CharacterRole role_in_ascii(char byte) {
    if ((byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') ||
        (byte >= '0' && byte <= '9')) {
        return CharacterRole::letter;
    }
    if (byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r') {
        return CharacterRole::space;
    }
    return byte < ' ' || byte == 0x7f ? CharacterRole::dropped : CharacterRole::alone;
}

class WordPiece final : public SubwordModel {
public:
    WordPiece(const Metadata &metadata, const Vocabulary &vocabulary)
        : vocabulary_(vocabulary), trie_(vocabulary),
          lowercases_(metadata.find<bool>(lowercase_key).value_or(true)),
          strips_accents_(metadata.find<bool>(strip_accents_key).value_or(lowercases_)),
          splits_ideographs_(metadata.find<bool>(split_ideographs_key).value_or(true)),
          max_word_length_(metadata.find<uint32_t>(max_word_length_key).value_or(100)),
          unknown_(vocabulary.special_id(metadata, "tokenizer.ggml.unknown_token_id",
                                         vocabulary.find("[UNK]"))) {}

    void encode(Stretch stretch, const WordSplitter::Visitor &check,
                std::vector<int32_t> &tokens) const override {
        const std::string decomposed =
            strips_accents_ ? normalized(stretch.text, {.composed = false, .compatible = false})
                            : std::string();
        std::string_view rest = strips_accents_ ? decomposed : stretch.text;
        std::string word(space_mark);
        size_t length = 0; // in characters
        const auto end_word = [&] {
            if (length != 0) {
                check({}); // The word itself says nothing, since a long one is a single token.
                append_word(length <= max_word_length_ ? word : std::string_view(), tokens);
                word.resize(space_mark.size());
                length = 0;
            }
        };
        while (!rest.empty()) {
            const Character character = first_character(rest);
            const CharacterRole role = role_of(character);
            if (role == CharacterRole::space || role == CharacterRole::alone) {
                end_word();
            }
            if ((role == CharacterRole::letter || role == CharacterRole::alone) &&
                ++length <= max_word_length_) {
                append_cased(rest.substr(0, character.length), word);
            }
            if (role == CharacterRole::alone) {
                end_word();
            }
            rest.remove_prefix(character.length);
        }
        end_word();
    }

    void encode_spelling(std::string_view spelling, std::vector<int32_t> &tokens) const override {
        append_word(spelling, tokens);
    }

    std::string decode(std::string_view spelling) const override {
        return replace_all(spelling, space_mark, " ");
    }

    std::optional<int32_t> unknown() const override { return unknown_; }

    Defaults defaults() const override {
        return {.adds_bos = true,
                .adds_eos = true,
                .bos = vocabulary_.find("[CLS]"),
                .eos = vocabulary_.find("[SEP]")};
    }

private:
    CharacterRole role_of(Character character) const {
        const int32_t point = character.code_point;
        if (!character.is_valid() || point == 0xfffd) {
            return CharacterRole::dropped;
        }
        if (point < 0x80) {
            return role_in_ascii(static_cast<char>(point));
        }
        const utf8proc_category_t category = utf8proc_category(point);
        if (category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
            category == UTF8PROC_CATEGORY_CO ||
            (category == UTF8PROC_CATEGORY_MN && strips_accents_)) {
            return CharacterRole::dropped;
        }
        if (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) {
            return CharacterRole::space;
        }
        const bool is_punctuation =
            category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
        return is_punctuation || (splits_ideographs_ && is_ideograph(point))
                   ? CharacterRole::alone
                   : CharacterRole::letter;
    }

    void append_cased(std::string_view character, std::string &word) const {
        if (const char byte = character.front(); is_ascii(byte)) {
            word += lowercases_ && byte >= 'A' && byte <= 'Z' ? static_cast<char>(byte + 32) : byte;
        } else if (lowercases_) {
            word += lower_cased(character);
        } else {
            word += character;
        }
    }

    // A word that is empty, or that tokens cannot spell to its end, is unknown as a whole.
    void append_word(std::string_view word, std::vector<int32_t> &tokens) const {
        const size_t start = tokens.size();
        do {
            size_t longest = 0;
            int32_t token = 0;
            if (tokens.size() == start || !word.starts_with(space_mark)) {
                trie_.for_each_prefix(word, [&](size_t length, int32_t id) {
                    longest = length;
                    token = id;
                });
            }
            if (longest == 0 || word.substr(0, longest) == space_mark) {
                tokens.resize(start);
                if (unknown_) {
                    tokens.push_back(*unknown_);
                }
                return;
            }
            tokens.push_back(token);
            word.remove_prefix(longest);
        } while (!word.empty());
    }

    const Vocabulary &vocabulary_;
    PrefixTrie trie_;
    bool lowercases_;
    bool strips_accents_;
    bool splits_ideographs_;
    size_t max_word_length_;
    std::optional<int32_t> unknown_;
};

} // namespace

std::unique_ptr<SubwordModel> make_wordpiece(const Metadata &metadata,
                                             const Vocabulary &vocabulary) {
    return std::make_unique<WordPiece>(metadata, vocabulary);
}

} // namespace backplane
