// GPT-2's BPE: text is cut into words, each byte is spelled as one visible character, and
// neighbours join in the order of a list of merges.
#include <bitset>
#include <stdexcept>

#include "byte_spelling.hpp"
#include "pair_merger.hpp"
#include "pre_tokenizers.hpp"
#include "subword_model.hpp"

namespace backplane {
namespace {

// Where the family of a model implies one, the loader has named it.
const PreTokenizer &pre_tokenizer_of(const Metadata &metadata) {
    if (const auto name = metadata.find<std::string>("tokenizer.ggml.pre")) {
        return pre_tokenizer_named(*name);
    }
    throw std::runtime_error("the model names no pre-tokenizer (tokenizer.ggml.pre), and a guess "
                             "would spoil its text; download a newer conversion of it");
}

class ByteLevelBpe final : public SubwordModel {
public:
    ByteLevelBpe(const Metadata &metadata, const Vocabulary &vocabulary)
        : vocabulary_(vocabulary), pre_tokenizer_(pre_tokenizer_of(metadata)),
          splitter_(find_text_steps(metadata).value_or(pre_tokenizer_.steps())),
          keeps_known_words_(
              metadata.find<bool>(ignore_merges_key).value_or(pre_tokenizer_.keeps_known_words)),
          merges_(metadata.get_strings("tokenizer.ggml.merges")) {
        for (size_t byte = 0; byte < has_byte_.size(); ++byte) {
            has_byte_[byte] =
                vocabulary.find(spell_bytes(std::string(1, static_cast<char>(byte)))).has_value();
        }
    }

    void encode(Stretch stretch, const WordSplitter::Visitor &check,
                std::vector<int32_t> &tokens) const override {
        PairMerger merger(rank_in(merges_));
        splitter_.split(stretch, [&](std::string_view word) {
            const std::string known = has_byte_.all() ? "" : known_bytes_of(word);
            const std::string_view mergeable = has_byte_.all() ? word : known;
            check(mergeable);
            if (const auto id =
                    keeps_known_words_ ? vocabulary_.find(word, TokenType::normal) : std::nullopt) {
                tokens.push_back(*id);
            } else {
                append_merged(mergeable, merger, tokens);
            }
        });
    }

    void encode_spelling(std::string_view spelling, std::vector<int32_t> &tokens) const override {
        PairMerger merger(rank_in(merges_));
        append_merged(known_bytes_of(spelling), merger, tokens);
    }

    std::string decode(std::string_view spelling) const override {
        std::string bytes;
        for (std::string_view rest = spelling; !rest.empty();) {
            const Character character = first_character(rest);
            const auto byte = byte_of_character(character);
            if (!byte) {
                return std::string(spelling); // a token that was added as plain text
            }
            bytes += *byte;
            rest.remove_prefix(character.length);
        }
        return bytes;
    }

    Defaults defaults() const override { return {.adds_bos = pre_tokenizer_.adds_bos}; }

private:
    // SmolLM's vocabulary lacks some, and its own tokenizer drops them.
    std::string known_bytes_of(std::string_view word) const {
        std::string known;
        while (!word.empty()) {
            const Character character = first_character(word);
            if (const auto byte = byte_of_character(character);
                byte && has_byte_[static_cast<uint8_t>(*byte)]) {
                known += word.substr(0, character.length);
            }
            word.remove_prefix(character.length);
        }
        return known;
    }

    void append_merged(std::string_view word, PairMerger &merger,
                       std::vector<int32_t> &tokens) const {
        for (const std::string_view symbol : merger.merge(word)) {
            const auto id = vocabulary_.find(symbol);
            if (!id) {
                throw std::runtime_error("the model's merges make a token that its vocabulary "
                                         "lacks, so it is damaged; download or convert it again");
            }
            tokens.push_back(*id);
        }
    }

    const Vocabulary &vocabulary_;
    const PreTokenizer &pre_tokenizer_;
    WordSplitter splitter_;
    bool keeps_known_words_;
    StringIndex merges_;
    std::bitset<256> has_byte_;
};

} // namespace

std::unique_ptr<SubwordModel> make_byte_level_bpe(const Metadata &metadata,
                                                  const Vocabulary &vocabulary) {
    return std::make_unique<ByteLevelBpe>(metadata, vocabulary);
}

} // namespace backplane
