// Turns a text, or a query and a document, into the tokens that an embedder or a reranker reads.
#pragma once

#include <map>
#include <optional>
#include <variant>

#include "jinja/template.hpp"
#include "tokenizer.hpp"

namespace backplane {

// Token ids get no prompt, but they do get the model's first and last token if they lack them.
using EmbeddingText = std::variant<std::string_view, std::vector<int32_t>>;

struct EmbeddingTokens {
    std::vector<int32_t> ids;
    uint32_t first_pooled = 0; // a mean begins here
    uint32_t first_of_second_type = UINT32_MAX;
};

// The functions that make tokens throw PromptTooLong for more than `max_length` of them, unless
// they are told to truncate. Any thread may use it.
class EmbeddingPrompts {
public:
    // A causal reranker reads a prompt that asks a question, and any other a pair of texts.
    EmbeddingPrompts(const Metadata &metadata, Tokenizer tokenizer, size_t max_length,
                     bool is_causal_reranker);

    const Tokenizer &tokenizer() const { return tokenizer_; }

    // Returns the model's prompt of that name, or without a name its default, which may be empty.
    // Throws std::invalid_argument for a name that the model does not have.
    std::string_view prompt_named(const std::optional<std::string> &name) const;

    // Returns the model's name for its prompt of queries or of documents, if it has one.
    std::optional<std::string> name_of_prompt(bool for_query) const;

    EmbeddingTokens for_text(const EmbeddingText &text, std::string_view prompt,
                             bool truncates) const;
    EmbeddingTokens for_pair(std::string_view query, std::string_view document,
                             std::string_view prompt, bool truncates) const;

private:
    std::vector<int32_t> encode(std::string_view text, bool truncates,
                                Tokenizer::EncodeOptions options = {}) const;
    EmbeddingTokens for_question(std::string_view query, std::string_view document,
                                 std::string_view prompt, bool truncates) const;
    jinja::Text question(std::string_view query, std::string_view document,
                         std::string_view prompt) const;
    size_t room_beside(size_t fixed_tokens) const;

    Tokenizer tokenizer_;
    size_t max_length_;
    std::vector<int32_t> opening_; // before each text, and like the next one token at most
    std::vector<int32_t> closing_;
    std::map<std::string, std::string> prompts_;
    std::optional<std::string> default_prompt_;
    bool pools_prompt_;
    uint32_t pair_separators_;
    bool has_second_type_;

    // A causal reranker has one of these.
    std::string question_form_; // with {query} and {document}
    std::optional<jinja::Template> question_template_;
};

} // namespace backplane
