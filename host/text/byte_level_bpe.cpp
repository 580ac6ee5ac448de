// GPT-2's BPE: text is cut into words, each byte is spelled as one visible character, and
// neighbours join in the order of a list of merges.
#include <array>
#include <stdexcept>

#include "pair_merger.hpp"
#include "pre_tokenizers.hpp"
#include "subword_model.hpp"
#include "utf8.hpp"
#include "word_splitter.hpp"

namespace backplane {
namespace {

// Visible Latin-1 characters stand for themselves, and the other bytes, in order, for U+0100 on.
constexpr auto code_point_of_byte = [] {
    std::array<int32_t, 256> table{};
    int32_t spare = 0x100;
    for (int32_t byte = 0; int32_t &code_point : table) {
        const bool is_visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        code_point = is_visible ? byte : spare++;
        ++byte;
    }
    return table;
}();

constexpr auto byte_of_code_point = [] {
    std::array<std::optional<char>, 0x200> table{};
    for (size_t byte = 0; byte < code_point_of_byte.size(); ++byte) {
        table[static_cast<size_t>(code_point_of_byte[byte])] = static_cast<char>(byte);
    }
    return table;
}();

std::string spell_byte(size_t byte) {
    std::array<uint8_t, 4> buffer{};
    const auto length = utf8proc_encode_char(code_point_of_byte[byte], buffer.data());
    return {buffer.begin(), buffer.begin() + length};
}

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
          splitter_(pre_tokenizer_.patterns),
          merges_(metadata.get_strings("tokenizer.ggml.merges")) {
        for (size_t byte = 0; byte < byte_spellings_.size(); ++byte) {
            if (std::string spelling = spell_byte(byte); vocabulary.find(spelling)) {
                byte_spellings_[byte] = std::move(spelling);
            }
        }
    }

    void encode(std::string_view text, std::vector<int32_t> &tokens) const override {
        // Merges are looked up as they are stored, "left right", so start-up need not parse them.
        std::string pair;
        PairMerger merger([&](std::string_view left, std::string_view right) {
            const auto rank = merges_.find(pair.assign(left).append(1, ' ').append(right));
            return rank ? std::optional(static_cast<float>(*rank)) : std::nullopt;
        });
        std::string spelled;
        splitter_.split(text, [&](std::string_view word) {
            spelled.clear();
            for (const char byte : word) {
                spelled += byte_spellings_[static_cast<uint8_t>(byte)];
            }
            append_word(spelled, merger, tokens);
        });
    }

    std::string decode(std::string_view spelling) const override {
        std::string bytes;
        for (std::string_view rest = spelling; !rest.empty();) {
            const Character character = first_character(rest);
            const auto index = static_cast<size_t>(character.code_point);
            const auto byte =
                index < byte_of_code_point.size() ? byte_of_code_point[index] : std::nullopt;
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
    void append_word(std::string_view word, PairMerger &merger,
                     std::vector<int32_t> &tokens) const {
        if (pre_tokenizer_.keeps_known_words) {
            if (const auto id = vocabulary_.find(word, TokenType::normal)) {
                tokens.push_back(*id);
                return;
            }
        }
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
    StringIndex merges_;
    // Empty for bytes that the vocabulary lacks, as SmolLM's does; its own tokenizer drops them.
    std::array<std::string, 256> byte_spellings_;
};

} // namespace

std::unique_ptr<SubwordModel> make_byte_level_bpe(const Metadata &metadata,
                                                  const Vocabulary &vocabulary) {
    return std::make_unique<ByteLevelBpe>(metadata, vocabulary);
}

} // namespace backplane
