#include "tokenizer.hpp"

#include <algorithm>
#include <stdexcept>

#include "file_error.hpp"
#include "special_tokens.hpp"
#include "subword_model.hpp"

namespace backplane {
namespace {

// Spelled for merging, a text usually grows up to threefold, and offsets into it have 32 bits.
constexpr size_t max_text_bytes = size_t{1} << 30;

std::unique_ptr<SubwordModel> make_subword_model(const Metadata &metadata,
                                                 const Vocabulary &vocabulary) {
    const auto kind = metadata.get<std::string>("tokenizer.ggml.model");
    if (kind == "llama" || kind == "gemma4") {
        return make_sentencepiece(metadata, vocabulary);
    }
    if (kind == "gpt2") {
        return make_byte_level_bpe(metadata, vocabulary);
    }
    throw std::runtime_error(
        fmt::format("the model's tokenizer {} is not supported; those known "
                    "are llama and gemma4 (SentencePiece) and gpt2 (byte-level BPE)",
                    quoted_excerpt(kind)));
}

std::vector<int32_t> find_endings(const Metadata &metadata, const Vocabulary &vocabulary,
                                  std::optional<int32_t> eos) {
    auto endings = metadata.find_array<int32_t>("tokenizer.ggml.eos_token_ids")
                       .value_or(std::vector<int32_t>());
    const auto add = [&](std::optional<int32_t> id) {
        if (id) {
            endings.push_back(*id);
        }
    };
    add(eos);
    add(vocabulary.special_id(metadata, "tokenizer.ggml.eot_token_id"));
    add(vocabulary.special_id(metadata, "tokenizer.ggml.eom_token_id"));
    add(vocabulary.find("</s>", TokenType::control)); // to Gemma it is an HTML tag
    for (const std::string_view name : ending_names) {
        // In gpt-oss this one closes a message, such as the reasoning, and the turn goes on.
        if (name != "<|end|>" || !vocabulary.find("<|return|>")) {
            add(vocabulary.find(name));
        }
    }
    return endings;
}

std::vector<int32_t> find_suppressed(const Metadata &metadata, const Vocabulary &vocabulary) {
    auto ids = metadata.find_array<int32_t>("tokenizer.ggml.suppress_tokens")
                   .value_or(std::vector<int32_t>());
    std::erase_if(ids, [&](int32_t id) { return !vocabulary.contains(id); });
    std::ranges::sort(ids);
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    return ids;
}

} // namespace

struct Tokenizer::Parts {
    explicit Parts(const Metadata &metadata)
        : vocabulary(metadata), special_tokens(metadata, vocabulary),
          model(make_subword_model(metadata, vocabulary)) {
        const SubwordModel::Defaults defaults = model->defaults();
        bos = vocabulary.special_id(metadata, "tokenizer.ggml.bos_token_id", defaults.bos);
        eos = vocabulary.special_id(metadata, "tokenizer.ggml.eos_token_id", defaults.eos);
        adds_bos = metadata.find<bool>("tokenizer.ggml.add_bos_token").value_or(defaults.adds_bos);
        adds_eos = metadata.find<bool>("tokenizer.ggml.add_eos_token").value_or(false);
        endings = find_endings(metadata, vocabulary, eos);
        suppressed = find_suppressed(metadata, vocabulary);
    }

    Vocabulary vocabulary;
    SpecialTokens special_tokens;
    std::unique_ptr<SubwordModel> model;
    std::optional<int32_t> bos;
    std::optional<int32_t> eos;
    bool adds_bos = false;
    bool adds_eos = false;
    std::vector<int32_t> endings;
    std::vector<int32_t> suppressed;
};

Tokenizer::Tokenizer(const Metadata &metadata) : parts_(std::make_shared<const Parts>(metadata)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const EncodeOptions &options) const {
    if (text.size() > max_text_bytes) {
        throw std::runtime_error("the text exceeds the limit of 1 GiB; give it in parts");
    }
    const SpecialTokens::Filter allows_control = [&](size_t offset, size_t length) {
        return options.parse_special &&
               (!options.allows_control || options.allows_control(offset, length));
    };
    std::vector<int32_t> tokens;
    for (size_t done = 0; done < text.size();) {
        const auto special = parts_->special_tokens.find_first(text, done, allows_control);
        const size_t plain_end = special ? special->start : text.size();
        if (plain_end > done) {
            parts_->model->encode({text.substr(done, plain_end - done), done == 0}, tokens);
        }
        if (!special) {
            break;
        }
        tokens.push_back(special->id);
        done = special->end;
    }

    if (options.add_bos && parts_->adds_bos && parts_->bos &&
        (tokens.empty() || tokens.front() != *parts_->bos)) {
        tokens.insert(tokens.begin(), *parts_->bos);
    }
    if (options.add_bos && parts_->adds_eos && parts_->eos) {
        tokens.push_back(*parts_->eos);
    }
    return tokens;
}

std::string Tokenizer::piece(int32_t id) const {
    const Vocabulary &vocabulary = parts_->vocabulary;
    if (!vocabulary.contains(id)) {
        return {};
    }
    switch (vocabulary.type(id)) {
    case TokenType::normal:
        return parts_->model->decode(vocabulary.text(id));
    case TokenType::user_defined:
        return std::string(vocabulary.text(id));
    case TokenType::byte:
        if (const auto byte = byte_of_token(vocabulary.text(id))) {
            return {*byte};
        }
        return {};
    default:
        return {};
    }
}

std::string Tokenizer::spelling(int32_t id) const {
    std::string text = piece(id);
    if (text.empty() && parts_->vocabulary.contains(id)) {
        text = parts_->vocabulary.text(id);
    }
    return text;
}

size_t Tokenizer::size() const {
    return static_cast<size_t>(parts_->vocabulary.size());
}

std::optional<int32_t> Tokenizer::bos() const {
    return parts_->bos;
}

std::optional<int32_t> Tokenizer::eos() const {
    return parts_->eos;
}

bool Tokenizer::adds_bos() const {
    return parts_->adds_bos && parts_->bos;
}

bool Tokenizer::ends_generation(int32_t id) const {
    return std::ranges::find(parts_->endings, id) != parts_->endings.end();
}

std::span<const int32_t> Tokenizer::suppressed() const {
    return parts_->suppressed;
}

} // namespace backplane
