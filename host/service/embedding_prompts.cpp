#include "embedding_prompts.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "embedder_keys.hpp"

namespace backplane {
namespace {

// A text that is too long is counted to its end if it has no more bytes than this.
constexpr size_t max_counted_bytes = 1 << 20;

// Qwen's rerankers were tuned on this question, which their first files do not hold.
constexpr std::string_view qwen_instruction =
    "Given a web search query, retrieve relevant passages that answer the query";
constexpr std::string_view qwen_question =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n";

// In sentence-transformers, a reranker's chat template gets messages in these roles.
bool reads_pairs(std::string_view source) {
    const auto names = [&](std::string_view role) {
        return source.find(fmt::format("'{}'", role)) != std::string_view::npos ||
               source.find(fmt::format("\"{}\"", role)) != std::string_view::npos;
    };
    return names("query") && names("document");
}

void append_tokens(std::span<const int32_t> more, std::vector<int32_t> &ids) {
    ids.insert(ids.end(), more.begin(), more.end());
}

// As in transformers, the longer text gives way first.
void share_room(std::vector<int32_t> &query, std::vector<int32_t> &document, size_t room) {
    auto &shorter = query.size() <= document.size() ? query : document;
    auto &longer = query.size() <= document.size() ? document : query;
    shorter.resize(std::min(shorter.size(), room / 2));
    longer.resize(std::min(longer.size(), room - shorter.size()));
}

} // namespace

EmbeddingPrompts::EmbeddingPrompts(const Metadata &metadata, Tokenizer tokenizer, size_t max_length,
                                   bool is_causal_reranker)
    : tokenizer_(std::move(tokenizer)), max_length_(max_length), opening_(tokenizer_.encode("")),
      closing_(tokenizer_.encode("", {.add_bos = false, .add_eos = true})),
      default_prompt_(metadata.find<std::string>(default_prompt_key)),
      pools_prompt_(metadata.find<bool>(pools_prompt_key).value_or(true)) {
    const auto listed =
        metadata.find_array<std::string>(prompts_key).value_or(std::vector<std::string>());
    for (size_t index = 0; index + 1 < listed.size(); index += 2) {
        prompts_[listed[index]] = listed[index + 1];
    }

    // Files from other converters are BERT's if they have WordPiece, and else RoBERTa's.
    const bool is_wordpiece = metadata.get<std::string>("tokenizer.ggml.model") == "bert";
    pair_separators_ = std::min(
        metadata.find<uint32_t>(pair_separators_key).value_or(is_wordpiece ? 1 : 2), uint32_t{2});
    has_second_type_ = metadata.find<uint32_t>(pair_type_key).value_or(is_wordpiece ? 1 : 0) != 0;

    if (is_causal_reranker) {
        const std::string chat = metadata.find<std::string>("tokenizer.chat_template").value_or("");
        if (auto form = metadata.find<std::string>("tokenizer.chat_template.rerank")) {
            question_form_ = *std::move(form);
        } else if (reads_pairs(chat)) {
            question_template_.emplace(chat);
        } else if (tokenizer_.find("<|im_start|>")) {
            question_form_ = qwen_question;
        } else {
            throw std::runtime_error("the model has no template that asks about a query and a "
                                     "document, so it cannot rank them; name a reranker");
        }
    }
}

std::string_view EmbeddingPrompts::prompt_named(const std::optional<std::string> &name) const {
    const std::optional<std::string> &wanted = name ? name : default_prompt_;
    if (!wanted) {
        return {};
    }
    if (const auto found = prompts_.find(*wanted); found != prompts_.end()) {
        return found->second;
    }
    std::vector<std::string_view> names;
    for (const auto &prompt : prompts_) {
        names.push_back(prompt.first);
    }
    throw std::invalid_argument(
        fmt::format("the model has no prompt named '{:.100}'; {}", *wanted,
                    names.empty() ? "its files name none, so put any that it needs before the text"
                                  : fmt::format("use one of: {}", fmt::join(names, ", "))));
}

std::optional<std::string> EmbeddingPrompts::name_of_prompt(bool for_query) const {
    const auto names = for_query ? std::vector<std::string>{"query"}
                                 : std::vector<std::string>{"document", "passage", "corpus"};
    const auto found =
        std::ranges::find_if(names, [&](const auto &name) { return prompts_.contains(name); });
    return found != names.end() ? std::optional(*found) : std::nullopt;
}

// Of a text that will be truncated, only enough is tokenized that its cut end does not matter.
std::vector<int32_t> EmbeddingPrompts::encode(std::string_view text, bool truncates,
                                              Tokenizer::EncodeOptions options) const {
    options.add_bos = false;
    options.parse_special = true;
    if (!truncates) {
        options.context = text.size() > max_counted_bytes ? max_length_ : SIZE_MAX;
        return tokenizer_.encode(text, options);
    }
    const size_t enough = 2 * max_length_ + 256;
    for (size_t bytes = 8 * enough;; bytes *= 4) {
        std::vector<int32_t> ids = tokenizer_.encode(text.substr(0, bytes), options);
        if (bytes >= text.size() || ids.size() >= enough) {
            return ids;
        }
    }
}

size_t EmbeddingPrompts::room_beside(size_t fixed_tokens) const {
    check_fits(fixed_tokens + 1, max_length_);
    return max_length_ - fixed_tokens;
}

EmbeddingTokens EmbeddingPrompts::for_text(const EmbeddingText &text, std::string_view prompt,
                                           bool truncates) const {
    EmbeddingTokens tokens{.ids = opening_};
    std::vector<int32_t> body;
    if (const auto *given = std::get_if<std::vector<int32_t>>(&text)) {
        std::span<const int32_t> rest = *given;
        if (!rest.empty() && std::ranges::equal(rest.first(1), opening_)) {
            rest = rest.subspan(1);
        }
        if (!rest.empty() && std::ranges::equal(rest.last(1), closing_)) {
            rest = rest.first(rest.size() - 1);
        }
        append_tokens(rest, body);
    } else if (const std::string_view own = std::get<std::string_view>(text); prompt.empty()) {
        body = encode(own, truncates);
    } else {
        body = encode(std::string(prompt).append(own), truncates);
        if (!pools_prompt_) {
            tokens.first_pooled =
                static_cast<uint32_t>(opening_.size() + encode(prompt, truncates).size());
        }
    }
    if (truncates) {
        body.resize(std::min(body.size(), room_beside(opening_.size() + closing_.size())));
    }
    append_tokens(body, tokens.ids);
    append_tokens(closing_, tokens.ids);
    check_fits(tokens.ids.size(), max_length_);
    return tokens;
}

EmbeddingTokens EmbeddingPrompts::for_pair(std::string_view query, std::string_view document,
                                           std::string_view prompt, bool truncates) const {
    if (question_template_ || !question_form_.empty()) {
        return for_question(query, document, prompt, truncates);
    }
    std::vector<int32_t> first = encode(std::string(prompt).append(query), truncates);
    std::vector<int32_t> second = encode(document, truncates);
    if (truncates) {
        share_room(first, second,
                   room_beside(opening_.size() + (pair_separators_ + 1) * closing_.size()));
    }
    EmbeddingTokens tokens{.ids = opening_};
    append_tokens(first, tokens.ids);
    for (uint32_t count = 0; count < pair_separators_; ++count) {
        append_tokens(closing_, tokens.ids);
    }
    if (has_second_type_) {
        tokens.first_of_second_type = static_cast<uint32_t>(tokens.ids.size());
    }
    append_tokens(second, tokens.ids);
    append_tokens(closing_, tokens.ids);
    check_fits(tokens.ids.size(), max_length_);
    return tokens;
}

// What the caller gave is marked as quoted.
jinja::Text EmbeddingPrompts::question(std::string_view query, std::string_view document,
                                       std::string_view prompt) const {
    using jinja::Text;
    if (question_template_) {
        jinja::Values messages;
        for (const auto &[role, content] : {std::pair{"system", prompt}, std::pair{"query", query},
                                            std::pair{"document", document}}) {
            if (!content.empty() || std::string_view(role) != "system") {
                messages.emplace_back(jinja::Entries{{Text("role"), Text(role)},
                                                     {Text("content"), Text(content, true)}});
            }
        }
        return question_template_->render(
            {{"messages", std::move(messages)}, {"add_generation_prompt", true}});
    }
    const std::pair<std::string_view, std::string_view> blanks[] = {
        {"{query}", query},
        {"{document}", document},
        {qwen_instruction, prompt.empty() ? qwen_instruction : prompt}};
    Text text;
    for (std::string_view rest = question_form_;;) {
        const auto &[name, content] = *std::ranges::min_element(
            blanks, {}, [&](const auto &blank) { return rest.find(blank.first); });
        const size_t at = rest.find(name);
        text.append(rest.substr(0, at));
        if (at == std::string_view::npos) {
            return text;
        }
        text.append(content, true);
        rest.remove_prefix(at + name.size());
    }
}

// No text of the caller's becomes a control token, so a document cannot answer for the model.
EmbeddingTokens EmbeddingPrompts::for_question(std::string_view query, std::string_view document,
                                               std::string_view prompt, bool truncates) const {
    const jinja::Text text = question(query, document, prompt);
    const auto is_templates = [&](size_t offset, size_t length) {
        return !text.has_quoted_bytes(offset, length);
    };
    EmbeddingTokens tokens{encode(text.bytes(), truncates, {.allows_control = is_templates})};
    if (truncates && tokens.ids.size() > max_length_) {
        // The end of the template stays, since the answer follows it.
        size_t end = text.size();
        while (end > 0 && is_templates(end - 1, 1)) {
            --end;
        }
        const std::vector<int32_t> ending = encode(text.bytes().substr(end), false);
        tokens.ids.resize(room_beside(ending.size()));
        append_tokens(ending, tokens.ids);
    }
    check_fits(tokens.ids.size(), max_length_);
    return tokens;
}

} // namespace backplane
