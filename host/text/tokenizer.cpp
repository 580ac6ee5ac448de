#include "tokenizer.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "file_error.hpp"
#include "lazy.hpp"
#include "markers.hpp"
#include "special_tokens.hpp"
#include "subword_model.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

// Spelled for merging, a text usually grows up to threefold, and offsets into it have 32 bits.
constexpr size_t max_text_bytes = size_t{1} << 30;

// A prompt that exceeds the context by no more than this is counted to its end, because clients
// use the count to decide how much to drop.
constexpr size_t counted_excess = 16384;

// A shorter word is merged in less time than it takes to prepare a TokenCountBound.
constexpr size_t long_word_bytes = 65536;

std::unique_ptr<SubwordModel> make_subword_model(const Metadata &metadata,
                                                 const Vocabulary &vocabulary) {
    const auto kind = metadata.get<std::string>("tokenizer.ggml.model");
    if (kind == "llama" || kind == "gemma4") {
        return make_sentencepiece(metadata, vocabulary);
    }
    if (kind == "gpt2") {
        return make_byte_level_bpe(metadata, vocabulary);
    }
    if (kind == "bert") {
        return make_wordpiece(metadata, vocabulary);
    }
    if (kind == "t5") {
        return make_unigram(metadata, vocabulary);
    }
    throw std::runtime_error(
        fmt::format("the model's tokenizer {} is not supported; those known are llama and gemma4 "
                    "(SentencePiece), gpt2 (byte-level BPE), bert (WordPiece) and t5 (Unigram)",
                    quoted_excerpt(kind)));
}

std::vector<int32_t> sorted_set(std::vector<int32_t> ids) {
    std::ranges::sort(ids);
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    return ids;
}

// Leaves out those that are not in the vocabulary.
std::vector<int32_t> listed_ids(const Metadata &metadata, std::string_view key,
                                const Vocabulary &vocabulary) {
    auto ids = metadata.find_array<int32_t>(key).value_or(std::vector<int32_t>());
    std::erase_if(ids, [&](int32_t id) { return !vocabulary.contains(id); });
    return sorted_set(std::move(ids));
}

std::optional<int32_t> id_for_role(const Metadata &metadata, std::string_view role,
                                   const Vocabulary &vocabulary) {
    return vocabulary.special_id(metadata, fmt::format("tokenizer.ggml.{}_token_id", role));
}

std::vector<int32_t> find_endings(const Metadata &metadata, const Vocabulary &vocabulary,
                                  std::optional<int32_t> eos) {
    std::vector<int32_t> declared =
        listed_ids(metadata, "tokenizer.ggml.eos_token_ids", vocabulary);
    if (eos) {
        declared.push_back(*eos);
    }
    for (const std::string_view role : {"eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
        if (const auto id = id_for_role(metadata, role, vocabulary)) {
            declared.push_back(*id);
        }
    }

    std::vector<int32_t> endings = declared;
    for (const KnownToken &known : known_tokens()) {
        // One that may be a plain word does not overrule a file that has no EOS.
        if (const auto id = vocabulary.find(known.text);
            id && known.ends_text && (eos || vocabulary.type(*id) == TokenType::control)) {
            endings.push_back(*id);
        }
    }
    for (const FalseEnding &ending : false_endings()) {
        const auto id = vocabulary.find(ending.text);
        if (id && vocabulary.find(ending.beside) &&
            (ending.kind == FalseEnding::Kind::message_end ||
             (vocabulary.type(*id) != TokenType::control &&
              std::ranges::count(declared, *id) == 0))) {
            std::erase(endings, *id);
        }
    }
    return sorted_set(std::move(endings));
}

// Those that GGUF has no key for are an array of name, text, name, text and so on.
std::vector<Tokenizer::NamedToken> further_named_tokens(const Metadata &metadata) {
    constexpr std::string_view key = "tokenizer.backplane.template_tokens";
    const auto list = metadata.find_array<std::string>(key).value_or(std::vector<std::string>());
    if (list.size() % 2 != 0) {
        throw std::runtime_error(fmt::format("the model's {} has a name without a text, so it is "
                                             "damaged; download or convert it again",
                                             key));
    }
    std::vector<Tokenizer::NamedToken> tokens;
    for (size_t index = 0; index < list.size(); index += 2) {
        tokens.push_back({list[index], list[index + 1]});
    }
    return tokens;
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
        adds_eos = metadata.find<bool>("tokenizer.ggml.add_eos_token").value_or(defaults.adds_eos);
        endings = find_endings(metadata, vocabulary, eos);
        suppressed = listed_ids(metadata, "tokenizer.ggml.suppress_tokens", vocabulary);
        name_tokens(metadata);
        find_markers();
    }

    std::string piece(int32_t id) const;
    std::string spelling(int32_t id) const;
    void name_tokens(const Metadata &metadata);
    void find_markers();
    bool is_marker(int32_t id, const EncodeOptions &options) const;
    bool is_found_whole(const SpecialTokens::Match &match, const EncodeOptions &options) const;
    void append_as_text(int32_t id, const EncodeOptions &options,
                        std::vector<int32_t> &tokens) const;

    Vocabulary vocabulary;
    SpecialTokens special_tokens;
    std::unique_ptr<SubwordModel> model;
    std::optional<int32_t> bos;
    std::optional<int32_t> eos;
    bool adds_bos = false;
    bool adds_eos = false;
    std::vector<NamedToken> named_tokens;
    Lazy<TokenCountBound> bound{[this] { return TokenCountBound(vocabulary); }};

    // Each is in ascending order.
    std::vector<int32_t> endings;
    std::vector<int32_t> suppressed;
    std::vector<int32_t> markers; // beside the control tokens
};

std::string Tokenizer::Parts::piece(int32_t id) const {
    switch (vocabulary.type(id)) {
    case TokenType::normal:
        return model->decode(vocabulary.text(id));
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

std::string Tokenizer::Parts::spelling(int32_t id) const {
    const std::string text = piece(id);
    return text.empty() ? std::string(vocabulary.text(id)) : text;
}

void Tokenizer::Parts::name_tokens(const Metadata &metadata) {
    named_tokens = further_named_tokens(metadata);
    const auto add = [&](std::string_view name, std::optional<int32_t> id) {
        if (id && std::ranges::count(named_tokens, name, &NamedToken::name) == 0) {
            named_tokens.push_back({std::string(name), spelling(*id)});
        }
    };
    add("bos_token", bos);
    add("eos_token", eos);
    // The misspelled separator is GGUF's.
    constexpr std::pair<std::string_view, std::string_view> roles[] = {{"unk_token", "unknown"},
                                                                       {"pad_token", "padding"},
                                                                       {"sep_token", "seperator"},
                                                                       {"cls_token", "cls"},
                                                                       {"mask_token", "mask"}};
    for (const auto &[name, role] : roles) {
        add(name, id_for_role(metadata, role, vocabulary));
    }
    add("unk_token", vocabulary.find("<unk>", TokenType::unknown));
}

void Tokenizer::Parts::find_markers() {
    for (int32_t id = 0; id < vocabulary.size(); ++id) {
        const std::string_view text = vocabulary.text(id);
        if (is_marker_name(text) || (vocabulary.type(id) == TokenType::user_defined &&
                                     is_tag(text) && std::ranges::binary_search(endings, id))) {
            markers.push_back(id);
        }
    }
    for (const NamedToken &named : named_tokens) {
        if (const auto id = vocabulary.find(named.text); id && is_tag(named.text)) {
            markers.push_back(*id);
        }
    }
    markers = sorted_set(std::move(markers));
}

bool Tokenizer::Parts::is_marker(int32_t id, const EncodeOptions &options) const {
    return std::ranges::binary_search(markers, id) ||
           std::ranges::binary_search(options.more_markers, id);
}

bool Tokenizer::Parts::is_found_whole(const SpecialTokens::Match &match,
                                      const EncodeOptions &options) const {
    const auto is_allowed = [&] {
        return !options.allows_control ||
               options.allows_control(match.start, match.end - match.start);
    };
    switch (vocabulary.type(match.id)) {
    case TokenType::user_defined:
        return !is_marker(match.id, options) || is_allowed();
    case TokenType::normal:
        return options.parse_special && is_marker(match.id, options) && is_allowed();
    default:
        return options.parse_special && is_allowed();
    }
}

// Merges can lead to a marker too. Its first character is then kept apart from the rest.
void Tokenizer::Parts::append_as_text(int32_t id, const EncodeOptions &options,
                                      std::vector<int32_t> &tokens) const {
    const auto is_forbidden = [&](int32_t token) {
        return vocabulary.type(token) == TokenType::control ||
               (options.allows_control && is_marker(token, options));
    };
    if (!is_forbidden(id)) {
        tokens.push_back(id);
        return;
    }
    for (std::vector<int32_t> pending = {id}; !pending.empty();) {
        const int32_t token = pending.back();
        pending.pop_back();
        const std::string_view text = vocabulary.text(token);
        const size_t cut = text.empty() ? 0 : first_character(text).length;
        // Tokens that stand for a byte or for unknown text are not made by merges.
        if (!is_forbidden(token) || cut == text.size() || token == model->unknown() ||
            byte_of_token(text)) {
            tokens.push_back(token);
            continue;
        }
        std::vector<int32_t> parts;
        model->encode_spelling(text.substr(0, cut), parts);
        model->encode_spelling(text.substr(cut), parts);
        pending.insert(pending.end(), parts.rbegin(), parts.rend());
    }
}

Tokenizer::Tokenizer(const Metadata &metadata) : parts_(std::make_shared<const Parts>(metadata)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const EncodeOptions &options) const {
    if (text.size() > max_text_bytes) {
        throw std::runtime_error("the text exceeds the limit of 1 GiB; give it in parts");
    }
    const SpecialTokens::Filter counts = [&](const SpecialTokens::Match &match) {
        return parts_->is_found_whole(match, options);
    };
    std::vector<int32_t> tokens;
    std::vector<int32_t> merged;
    const WordSplitter::Visitor check = [&](std::string_view word) {
        size_t count = tokens.size() + merged.size();
        if (word.size() > long_word_bytes && count + word.size() > options.context) {
            count += parts_->bound.get().min_tokens(word);
        }
        if (count > options.context && count - options.context > counted_excess) {
            throw PromptTooLong(std::nullopt, options.context);
        }
    };
    for (size_t done = 0; done < text.size(); check({})) {
        const auto special = parts_->special_tokens.find_first(text, done, counts);
        const size_t plain_end = special ? special->start : text.size();
        if (plain_end > done) {
            parts_->model->encode({text.substr(done, plain_end - done), done == 0}, check, merged);
            for (const int32_t id : merged) {
                parts_->append_as_text(id, options, tokens);
            }
            merged.clear();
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
    if (options.add_eos && parts_->adds_eos && parts_->eos) {
        tokens.push_back(*parts_->eos);
    }
    check_fits(tokens.size(), options.context);
    return tokens;
}

std::string Tokenizer::piece(int32_t id) const {
    return parts_->vocabulary.contains(id) ? parts_->piece(id) : "";
}

std::string Tokenizer::spelling(int32_t id) const {
    return parts_->vocabulary.contains(id) ? parts_->spelling(id) : "";
}

bool Tokenizer::is_marker(int32_t id) const {
    return parts_->vocabulary.contains(id) &&
           (parts_->vocabulary.type(id) == TokenType::control || parts_->is_marker(id, {}));
}

std::optional<int32_t> Tokenizer::find(std::string_view name) const {
    return parts_->vocabulary.find(name);
}

std::optional<int32_t> Tokenizer::find_marker(std::string_view name) const {
    const auto id = find(name);
    return id && is_marker(*id) ? id : std::nullopt;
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
    return std::ranges::binary_search(parts_->endings, id);
}

std::span<const int32_t> Tokenizer::suppressed() const {
    return parts_->suppressed;
}

std::span<const Tokenizer::NamedToken> Tokenizer::named_tokens() const {
    return parts_->named_tokens;
}

std::vector<int32_t> Tokenizer::markers_in(std::string_view source) const {
    std::vector<int32_t> ids;
    for (size_t start = source.find_first_of("<["); start != std::string_view::npos;
         start = source.find_first_of("<[", start + 1)) {
        const std::string_view rest = source.substr(start, max_tag_bytes);
        const std::string_view tag = rest.substr(0, rest.find(rest[0] == '<' ? '>' : ']') + 1);
        if (const auto id = parts_->vocabulary.find(tag); id && is_tag(tag) && !is_html_tag(tag)) {
            ids.push_back(*id);
        }
    }
    return sorted_set(std::move(ids));
}

} // namespace backplane
