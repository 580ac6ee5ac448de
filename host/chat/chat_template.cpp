#include "chat_template.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "jinja/template.hpp"
#include "saved_text.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

using jinja::Text;

std::string own_template(const Metadata &metadata) {
    auto source = metadata.find<std::string>("tokenizer.chat_template");
    if (!source) {
        throw std::runtime_error("the model has no chat template; use a model that is tuned for "
                                 "chat, or give a template with --chat-template-file");
    }
    return std::move(*source);
}

void check_is_text(std::string_view source) {
    require_utf8(source, "the chat template");
    const std::string text = clean_saved_text(source);
    std::string_view rest = text;
    while (!rest.empty() && jinja::is_space(first_character(rest).code_point)) {
        rest.remove_prefix(first_character(rest).length);
    }
    if (rest.empty()) {
        throw std::runtime_error(
            "the chat template is empty; give another with --chat-template-file");
    }
}

Text quotation(std::string_view text) {
    return Text(text, true);
}

// Some templates make a control token of the role: '<|' + role + '|>'
Text role_text(std::string_view role) {
    constexpr std::array usual = {"system", "developer", "user", "assistant", "tool"};
    return Text(role, std::ranges::find(usual, role) == usual.end());
}

jinja::Value message_value(const ChatMessage &message) {
    jinja::Entries fields = {{Text("role"), role_text(message.role)},
                             {Text("content"), quotation(message.content)}};
    if (!message.reasoning.empty()) {
        fields.emplace_back(Text("reasoning_content"), quotation(message.reasoning));
        fields.emplace_back(Text("thinking"), quotation(message.reasoning)); // for gpt-oss
    }
    if (!message.name.empty()) {
        fields.emplace_back(Text("name"), quotation(message.name));
    }
    return fields;
}

struct VariableValue {
    jinja::Value operator()(const std::string &text) const { return quotation(text); }
    jinja::Value operator()(auto number) const { return number; }
};

jinja::Variables token_variables(const Tokenizer &tokenizer) {
    std::map<std::string, jinja::Values> texts;
    for (const auto &[name, text] : tokenizer.named_tokens()) {
        texts[name].emplace_back(Text(text));
    }
    jinja::Variables variables;
    for (auto &[name, list] : texts) {
        const bool is_list = list.size() > 1 || name == "additional_special_tokens";
        variables.emplace(name, is_list ? jinja::Value(std::move(list)) : list.front());
    }
    return variables;
}

jinja::Variables variables_for(const std::vector<ChatMessage> &messages, const ChatOptions &options,
                               const Tokenizer &tokenizer) {
    jinja::Values message_values;
    for (const ChatMessage &message : messages) {
        message_values.push_back(message_value(message));
    }
    jinja::Variables variables = {{"messages", std::move(message_values)},
                                  {"add_generation_prompt", options.add_generation_prompt},
                                  {"tools", nullptr},
                                  {"documents", nullptr}};
    // The caller's variables take the place of the other special tokens, as in transformers.
    jinja::Variables tokens = token_variables(tokenizer);
    variables.insert(tokens.extract("bos_token"));
    variables.insert(tokens.extract("eos_token"));
    for (const auto &[name, variable] : options.variables) {
        if (!variables.emplace(name, std::visit(VariableValue(), variable)).second) {
            throw std::invalid_argument(
                fmt::format("the chat template's variable '{}' cannot be set", name));
        }
    }
    variables.merge(tokens);
    return variables;
}

std::vector<int32_t> tokens_of(const Text &text, const Tokenizer &tokenizer,
                               std::span<const int32_t> markers) {
    const auto is_the_templates = [&](size_t offset, size_t length) {
        return !text.has_quoted_bytes(offset, length);
    };
    std::vector<int32_t> tokens =
        tokenizer.encode(text.bytes(), {.add_bos = false,
                                        .parse_special = true,
                                        .allows_control = is_the_templates,
                                        .more_markers = markers});

    // The template may write a BOS, even twice, and the tokenizer may want one.
    if (const auto bos = tokenizer.bos()) {
        const auto rest = std::ranges::find_if(tokens, [&](int32_t id) { return id != *bos; });
        if (rest != tokens.begin() || tokenizer.adds_bos()) {
            tokens.insert(tokens.erase(tokens.begin(), rest), *bos);
        }
    }
    return tokens;
}

} // namespace

ChatTemplate::ChatTemplate(const Metadata &metadata, Tokenizer tokenizer)
    : ChatTemplate(own_template(metadata), std::move(tokenizer)) {}

ChatTemplate::ChatTemplate(std::string_view source, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)) {
    check_is_text(source);
    try {
        template_ = std::make_shared<const jinja::Template>(source);
    } catch (const jinja::Error &error) {
        throw std::runtime_error(fmt::format(
            "the chat template cannot be used: {}; give another with --chat-template-file",
            error.what()));
    }
    markers_ = tokenizer_.markers_in(source);
}

TextPrompt ChatTemplate::apply(const std::vector<ChatMessage> &messages,
                               const ChatOptions &options) const {
    try {
        const Text text = template_->render(variables_for(messages, options, tokenizer_));
        return {std::string(text.bytes()), tokens_of(text, tokenizer_, markers_)};
    } catch (const jinja::Error &error) {
        throw std::invalid_argument(
            fmt::format("the chat template fails on these messages: {}", error.what()));
    }
}

} // namespace backplane
