#include "chat_template.hpp"

#include <algorithm>
#include <stdexcept>

#include "jinja/template.hpp"
#include "saved_text.hpp"
#include "template_input.hpp"
#include "tool_set.hpp"
#include "utf8.hpp"

namespace backplane {
namespace {

using jinja::Text;

// The conversations that try a template out are a few words long.
constexpr uint64_t max_probe_steps = 500'000;

// This follows the text that is to be continued, to show where the template has put it. Its space
// is lost if the template trims messages.
constexpr std::string_view continuation_mark = "CONTINUE_FINAL_MESSAGE_TAG ";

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

struct VariableValue {
    jinja::Value operator()(const std::string &text) const { return Text(text, true); }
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

// Adds all the other variables to those of the conversation.
jinja::Variables all_variables(jinja::Variables variables, bool adds_generation_prompt,
                               const ChatOptions &options, const Tokenizer &tokenizer) {
    variables.insert({{"add_generation_prompt", adds_generation_prompt}, {"documents", nullptr}});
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
                               std::span<const int32_t> markers, size_t context) {
    const auto is_the_templates = [&](size_t offset, size_t length) {
        return !text.has_quoted_bytes(offset, length);
    };
    std::vector<int32_t> tokens =
        tokenizer.encode(text.bytes(), {.add_bos = false,
                                        .parse_special = true,
                                        .allows_control = is_the_templates,
                                        .more_markers = markers,
                                        .context = context});

    // The template may write a BOS, even twice, and the tokenizer may want one.
    if (const auto bos = tokenizer.bos()) {
        const auto rest = std::ranges::find_if(tokens, [&](int32_t id) { return id != *bos; });
        if (rest != tokens.begin() || tokenizer.adds_bos()) {
            tokens.insert(tokens.erase(tokens.begin(), rest), *bos);
        }
    }
    check_fits(tokens.size(), context);
    return tokens;
}

bool ends_in_open_answer(const std::vector<ChatMessage> &messages, const ChatOptions &options) {
    return options.continues_last_message && !messages.empty() &&
           messages.back().role == "assistant" && messages.back().tool_calls.empty();
}

Text cut_at_continuation(const Text &text) {
    const size_t end = text.bytes().rfind(jinja::strip(continuation_mark, jinja::Side::right));
    if (end == Text::npos) {
        throw std::invalid_argument("the chat template leaves out the last message, so that cannot "
                                    "be continued; end with a message of the user");
    }
    const bool is_trimmed = !text.bytes().substr(end).starts_with(continuation_mark);
    const Text start = text.part(0, end);
    return is_trimmed ? jinja::strip(start, jinja::Side::right) : start;
}

} // namespace

struct ChatTemplate::Parts {
    Parts(std::string_view source, Tokenizer given_tokenizer)
        : parsed(source), tokenizer(std::move(given_tokenizer)),
          markers(tokenizer.markers_in(source)) {
        traits = probe_template(source, [&](jinja::Variables variables) {
            try {
                return std::string(
                    parsed
                        .render(all_variables(std::move(variables), true, {}, tokenizer),
                                max_probe_steps)
                        .bytes());
            } catch (const jinja::Error &) {
                return std::string();
            }
        });
    }

    Text render(std::span<const ChatMessage> messages, const ChatOptions &options,
                bool adds_generation_prompt) const;
    Text write(const std::vector<ChatMessage> &messages, const ChatOptions &options) const;

    jinja::Template parsed;
    Tokenizer tokenizer;
    std::vector<int32_t> markers; // that the template spells
    TemplateTraits traits;
};

Text ChatTemplate::Parts::render(std::span<const ChatMessage> messages, const ChatOptions &options,
                                 bool adds_generation_prompt) const {
    Text text = parsed.render(all_variables(conversation_variables(messages, options.tools, traits),
                                            adds_generation_prompt, options, tokenizer));

    // Gemma 4's template closes a turn that has both text and calls, and then opens no other.
    if (adds_generation_prompt && !messages.empty() && messages.back().role == "tool" &&
        text.bytes().ends_with("<turn|>\n")) {
        text.append("<|turn>model\n");
    }
    return text;
}

Text ChatTemplate::Parts::write(const std::vector<ChatMessage> &messages,
                                const ChatOptions &options) const {
    if (is_continued(messages, options)) {
        std::vector<ChatMessage> marked = messages;
        marked.back().content += continuation_mark;
        return cut_at_continuation(render(marked, options, false));
    }
    if (ends_in_open_answer(messages, options)) { // which is empty
        return render(std::span(messages).first(messages.size() - 1), options, true);
    }
    return render(messages, options, options.add_generation_prompt);
}

ChatTemplate::ChatTemplate(const Metadata &metadata, Tokenizer tokenizer)
    : ChatTemplate(own_template(metadata), std::move(tokenizer)) {}

ChatTemplate::ChatTemplate(std::string_view source, Tokenizer tokenizer) {
    check_is_text(source);
    try {
        parts_ = std::make_shared<const Parts>(source, std::move(tokenizer));
    } catch (const jinja::Error &error) {
        throw std::runtime_error(fmt::format(
            "the chat template cannot be used: {}; give another with --chat-template-file",
            error.what()));
    }
}

TextPrompt ChatTemplate::apply(const std::vector<ChatMessage> &messages, const ChatOptions &options,
                               size_t context) const {
    check_tools(options);
    if (!options.tools.empty() && !parts_->traits.format &&
        options.tool_choice != ToolChoice::none) {
        throw ToolError(
            "the model's chat template has no format of tool calls that Backplane knows; leave the "
            "tools out, use a model that calls tools, or give another template with "
            "--chat-template-file");
    }
    try {
        const Text text = parts_->write(messages, options);
        if (!options.tools.empty() && options.tool_choice != ToolChoice::none &&
            text.bytes().find(options.tools.back().name) == Text::npos) {
            throw tool_error(options.tools.back(),
                             "the chat template leaves it out with these messages");
        }
        std::vector<int32_t> tokens = tokens_of(text, parts_->tokenizer, parts_->markers, context);
        return {std::string(text.bytes()), std::move(tokens)};
    } catch (const jinja::Error &error) {
        throw std::invalid_argument(
            fmt::format("the chat template fails on these messages: {}", error.what()));
    }
}

std::shared_ptr<const ToolSet> ChatTemplate::tools_for(const ChatOptions &options) const {
    if (options.tools.empty() || !parts_->traits.format) {
        return nullptr;
    }
    return std::make_shared<const ToolSet>(*parts_->traits.format, options, parts_->tokenizer);
}

bool is_continued(const std::vector<ChatMessage> &messages, const ChatOptions &options) {
    return ends_in_open_answer(messages, options) &&
           !(messages.back().content.empty() && messages.back().reasoning.empty());
}

} // namespace backplane
