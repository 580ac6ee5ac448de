#include "chat_template.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "jinja/template.hpp"

namespace backplane {
namespace {

using jinja::Text;

std::string own_template(const Metadata &metadata) {
    auto source = metadata.find<std::string>("tokenizer.chat_template");
    if (!source || source->empty()) {
        throw std::runtime_error("the model has no chat template; use a model that is tuned for "
                                 "chat, or give a template with --chat-template-file");
    }
    return std::move(*source);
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
    if (const auto bos = tokenizer.bos()) {
        variables["bos_token"] = Text(tokenizer.spelling(*bos));
    }
    if (const auto eos = tokenizer.eos()) {
        variables["eos_token"] = Text(tokenizer.spelling(*eos));
    }
    for (const auto &[name, variable] : options.variables) {
        if (!variables.emplace(name, std::visit(VariableValue(), variable)).second) {
            throw std::invalid_argument(
                fmt::format("the chat template's variable '{}' cannot be set", name));
        }
    }
    return variables;
}

std::vector<int32_t> tokens_of(const Text &text, const Tokenizer &tokenizer) {
    const auto is_the_templates = [&](size_t offset, size_t length) {
        return !text.has_quoted_bytes(offset, length);
    };
    std::vector<int32_t> tokens = tokenizer.encode(
        text.bytes(),
        {.add_bos = false, .parse_special = true, .allows_control = is_the_templates});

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
    try {
        template_ = std::make_shared<const jinja::Template>(source);
    } catch (const jinja::Error &error) {
        throw std::runtime_error(fmt::format(
            "the chat template cannot be used: {}; give another with --chat-template-file",
            error.what()));
    }
}

ChatPrompt ChatTemplate::apply(const std::vector<ChatMessage> &messages,
                               const ChatOptions &options) const {
    try {
        const Text text = template_->render(variables_for(messages, options, tokenizer_));
        return {std::string(text.bytes()), tokens_of(text, tokenizer_)};
    } catch (const jinja::Error &error) {
        throw std::invalid_argument(
            fmt::format("the chat template fails on these messages: {}", error.what()));
    }
}

} // namespace backplane
