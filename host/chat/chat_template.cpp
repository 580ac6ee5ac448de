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

std::vector<const ChatImage *> images_of(const std::vector<ChatMessage> &messages) {
    std::vector<const ChatImage *> images;
    for (const ChatMessage &message : messages) {
        for (const ChatImage &image : message.images) {
            images.push_back(&image);
        }
    }
    if (images.size() > max_prompt_images) {
        throw ImageError(*images[max_prompt_images],
                         fmt::format("the messages have {} images, and the limit is {}; leave the "
                                     "oldest out",
                                     images.size(), max_prompt_images));
    }
    return images;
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
                bool adds_generation_prompt, std::string_view image_text) const;
    Text write(const std::vector<ChatMessage> &messages, const ChatOptions &options,
               std::string_view image_text = {}) const;
    Text write_with_images(const std::vector<ChatMessage> &messages, const ChatOptions &options,
                           const ImageReader &reader, size_t context, PromptTiles &tiles) const;

    jinja::Template parsed;
    Tokenizer tokenizer;
    std::vector<int32_t> markers; // that the template spells
    TemplateTraits traits;
};

Text ChatTemplate::Parts::render(std::span<const ChatMessage> messages, const ChatOptions &options,
                                 bool adds_generation_prompt, std::string_view image_text) const {
    Text text = parsed.render(
        all_variables(conversation_variables(messages, options.tools, traits, image_text),
                      adds_generation_prompt, options, tokenizer));

    // Gemma 4's template closes a turn that has both text and calls, and then opens no other.
    if (adds_generation_prompt && !messages.empty() && messages.back().role == "tool" &&
        text.bytes().ends_with("<turn|>\n")) {
        text.append("<|turn>model\n");
    }
    return text;
}

Text ChatTemplate::Parts::write(const std::vector<ChatMessage> &messages,
                                const ChatOptions &options, std::string_view image_text) const {
    if (is_continued(messages, options)) {
        std::vector<ChatMessage> marked = messages;
        marked.back().content += continuation_mark;
        return cut_at_continuation(render(marked, options, false, image_text));
    }
    if (ends_in_open_answer(messages, options)) { // which is empty
        return render(std::span(messages).first(messages.size() - 1), options, true, image_text);
    }
    return render(messages, options, options.add_generation_prompt, image_text);
}

// A template that knows images gets them as parts of the content. One that loses any, or refuses
// them in some role, gets the model's placeholder within the text instead.
Text ChatTemplate::Parts::write_with_images(const std::vector<ChatMessage> &messages,
                                            const ChatOptions &options, const ImageReader &reader,
                                            size_t context, PromptTiles &tiles) const {
    const std::vector<const ChatImage *> images = images_of(messages);
    std::vector<Text> pieces;
    try {
        pieces = split_at_own(write(messages, options), reader.marker());
    } catch (const jinja::Error &) {
        pieces.clear();
    }
    if (pieces.size() != images.size() + 1) {
        pieces = split_at_own(write(messages, options, reader.placeholder()), reader.marker());
    }
    if (pieces.size() != images.size() + 1) {
        throw std::invalid_argument("the chat template leaves out a message with an image; put the "
                                    "image into a message of the user");
    }
    Text text = pieces[0];
    for (size_t index = 0; index < images.size(); ++index) {
        text.append(reader.read(*images[index], options.cache_scope, context, tiles))
            .append(pieces[index + 1]);
    }
    return text;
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

ChatTemplate ChatTemplate::with_images(std::shared_ptr<const ImageReader> reader) const {
    ChatTemplate copy = *this;
    copy.images_ = std::move(reader);
    return copy;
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
    const std::vector<const ChatImage *> images = images_of(messages);
    if (!images.empty() && !images_) {
        throw ImageError(*images[0], "the model has no tower for images; use one that has, or give "
                                     "its projector file with --mmproj");
    }
    try {
        PromptTiles tiles;
        const Text text =
            images.empty() ? parts_->write(messages, options)
                           : parts_->write_with_images(messages, options, *images_, context, tiles);
        if (!options.tools.empty() && options.tool_choice != ToolChoice::none &&
            text.bytes().find(options.tools.back().name) == Text::npos) {
            throw tool_error(options.tools.back(),
                             "the chat template leaves it out with these messages");
        }
        std::vector<int32_t> tokens = tokens_of(text, parts_->tokenizer, parts_->markers, context);
        if (!images.empty()) {
            tokens = images_->with_runs(tokens, tiles);
            check_fits(tokens.size(), context);
        }
        return {std::string(text.bytes()), std::move(tokens), std::move(tiles)};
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
