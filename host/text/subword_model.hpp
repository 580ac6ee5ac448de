// The part in which kinds of vocabulary differ: plain text to tokens, and back.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "vocabulary.hpp"
#include "word_splitter.hpp"

namespace backplane {

class SubwordModel {
public:
    virtual ~SubwordModel() = default;

    // Appends the tokens of text that holds no special token. `check` sees each word before it is
    // merged, spelled as tokens are, and may throw.
    virtual void encode(Stretch stretch, const WordSplitter::Visitor &check,
                        std::vector<int32_t> &tokens) const = 0;

    // The same for a part of a token's spelling, which is merged as it is.
    virtual void encode_spelling(std::string_view spelling, std::vector<int32_t> &tokens) const = 0;

    // The bytes that the spelling of a normal token stands for.
    virtual std::string decode(std::string_view spelling) const = 0;

    // The token that encode() gives for text that the vocabulary cannot spell.
    virtual std::optional<int32_t> unknown() const { return std::nullopt; }

    // What holds where the metadata is silent.
    struct Defaults {
        bool adds_bos = false;
        bool adds_eos = false;
        std::optional<uint32_t> bos;
        std::optional<uint32_t> eos;
    };
    virtual Defaults defaults() const = 0;
};

// The vocabulary must outlive the result.
std::unique_ptr<SubwordModel> make_sentencepiece(const Metadata &, const Vocabulary &);
std::unique_ptr<SubwordModel> make_byte_level_bpe(const Metadata &, const Vocabulary &);
std::unique_ptr<SubwordModel> make_unigram(const Metadata &, const Vocabulary &);
std::unique_ptr<SubwordModel> make_wordpiece(const Metadata &, const Vocabulary &);

} // namespace backplane
