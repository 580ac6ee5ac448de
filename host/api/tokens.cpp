// Texts and conversations to tokens, and back.
#include "boundary.hpp"
#include "handles.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

struct OwnedTokens : bp_tokens {
    OwnedTokens(std::vector<int32_t> tokens, std::string spelled, bp_prompt_images shown = {})
        : own_ids(std::move(tokens)), own_text(std::move(spelled)), own_images(std::move(shown)) {
        static_cast<bp_tokens &>(*this) = {
            sizeof(bp_tokens), own_ids.data(),
            own_ids.size(),    own_text.c_str(),
            own_text.size(),   own_images.tiles.tiles.empty() ? nullptr : &own_images};
    }

    std::vector<int32_t> own_ids;
    std::string own_text;
    bp_prompt_images own_images;
};

std::vector<ChatMessage> read_messages(const bp_chat &chat) {
    require(chat.messages.data || chat.messages.count == 0, "the array of messages");
    std::vector<ChatMessage> messages;
    for (const bp_message &message : read_array<bp_message>(chat.messages, "bp_message")) {
        messages.push_back({&required(message.role, "the role of a message"),
                            or_empty(message.content), or_empty(message.reasoning)});
    }
    for (size_t index = 0; const bp_image &image : read_array<bp_image>(chat.images, "bp_image")) {
        const std::string name = "number " + std::to_string(index++);
        require(image.file != nullptr, "the file of an image");
        if (image.message >= messages.size() ||
            image.offset > messages[image.message].content.size()) {
            throw std::invalid_argument("the image " + name + " stands outside the messages");
        }
        std::vector<ChatImage> &images = messages[image.message].images;
        images.insert(std::ranges::upper_bound(images, image.offset, {}, &ChatImage::offset),
                      {image.offset,
                       std::make_shared<const std::string>(static_cast<const char *>(image.file),
                                                           image.file_size),
                       name});
    }
    return messages;
}

ChatOptions read_options(const bp_chat &chat) {
    constexpr uint32_t reasoning_flags = BP_CHAT_REASONING_ON | BP_CHAT_REASONING_OFF;
    check_flags(chat.flags, BP_CHAT_NO_GENERATION_PROMPT | reasoning_flags);
    ChatOptions options{.add_generation_prompt = (chat.flags & BP_CHAT_NO_GENERATION_PROMPT) == 0};
    if ((chat.flags & reasoning_flags) != 0) {
        options.variables["enable_thinking"] = (chat.flags & BP_CHAT_REASONING_OFF) == 0;
    }
    if (chat.reasoning_effort) {
        options.variables["reasoning_effort"] = std::string(chat.reasoning_effort);
    }
    return options;
}

} // namespace

void bp_tokens_free(bp_tokens *tokens) {
    delete static_cast<OwnedTokens *>(tokens);
}

bp_status bp_tokenize(const bp_model *model, const char *text, size_t text_size, uint32_t flags,
                      bp_tokens **tokens, bp_error *error) {
    return guarded(error, [&] {
        bp_tokens *&result = cleared(tokens);
        require(text || text_size == 0, "the text");
        check_flags(flags, BP_TOKENIZE_NO_BOS | BP_TOKENIZE_SPECIAL);
        const std::string_view bytes(text, text_size);
        std::vector<int32_t> ids =
            required(model, "the model")
                .opened.tokenizer()
                .encode(bytes, {.add_bos = (flags & BP_TOKENIZE_NO_BOS) == 0,
                                .parse_special = (flags & BP_TOKENIZE_SPECIAL) != 0});
        result = new OwnedTokens(std::move(ids), std::string(bytes));
    });
}

bp_status bp_detokenize(const bp_model *model, const int32_t *ids, size_t count, bp_tokens **tokens,
                        bp_error *error) {
    return guarded(error, [&] {
        bp_tokens *&result = cleared(tokens);
        require(ids || count == 0, "the array of ids");
        const Tokenizer &tokenizer = required(model, "the model").opened.tokenizer();
        std::string text;
        for (const int32_t id : std::span(ids, count)) {
            text += tokenizer.piece(id);
        }
        result = new OwnedTokens({ids, ids + count}, std::move(text));
    });
}

bp_status bp_apply_chat_template(const bp_model *model, const bp_chat *chat, bp_tokens **tokens,
                                 bp_error *error) {
    return guarded(error, [&] {
        bp_tokens *&result = cleared(tokens);
        const bp_chat given =
            read_struct(&required(chat, "the chat"), "bp_chat", offsetof(bp_chat, images));
        const ChatTemplate &chat_template = required(model, "the model").opened.chat_template();
        TextPrompt prompt = chat_template.apply(read_messages(given), read_options(given));
        result = new OwnedTokens(std::move(prompt.tokens), std::move(prompt.text),
                                 {model, std::move(prompt.images)});
    });
}
