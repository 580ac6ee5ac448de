#include "opened_model.hpp"

#include <algorithm>
#include <random>

namespace backplane {
namespace {

std::vector<int32_t> find_end_tokens(const Tokenizer &tokenizer) {
    std::vector<int32_t> tokens;
    for (int32_t id = 0; static_cast<size_t>(id) < tokenizer.size(); ++id) {
        if (tokenizer.ends_generation(id)) {
            tokens.push_back(id);
        }
    }
    return tokens;
}

} // namespace

OpenedModel::OpenedModel(Model model, std::optional<std::string> template_source)
    : model_(std::move(model)), tokenizer_(model_.metadata),
      images_(model_.tower ? std::make_shared<const ImageReader>(model_, tokenizer_) : nullptr),
      chat_template_([this, source = std::move(template_source)] {
          return (source ? ChatTemplate(*source, tokenizer_)
                         : ChatTemplate(model_.metadata, tokenizer_))
              .with_images(images_);
      }),
      end_tokens_([this] { return find_end_tokens(tokenizer_); }) {}

TextPrompt OpenedModel::raw_prompt(std::string text, size_t context) const {
    std::vector<int32_t> tokens =
        tokenizer_.encode(text, {.parse_special = true, .context = context});
    if (const auto bos = tokenizer_.bos(); bos && tokens.empty()) {
        tokens = {*bos};
    }
    return {std::move(text), std::move(tokens)};
}

Request OpenedModel::chat_request(Request request, const std::vector<ChatMessage> &messages,
                                  const ChatOptions &options, size_t context) const {
    if (request.grammar && is_continued(messages, options)) {
        throw std::invalid_argument("a last message of the assistant cannot be continued under a "
                                    "schema or a grammar; leave one of them out");
    }
    request.prompt = chat_template().apply(messages, options, context);
    request.reply.splits_reasoning = true;
    request.reply.tools = chat_template().tools_for(options);
    return request;
}

SamplingOptions OpenedModel::sampling_for(const Request &request) const {
    SamplingOptions options = request.sampling;
    if (request.draws_seed) {
        options.seed = std::random_device()();
    }
    std::ranges::copy(tokenizer_.suppressed(), std::back_inserter(options.banned));
    if (request.ignores_end_tokens) {
        std::ranges::copy(end_tokens_.get(), std::back_inserter(options.banned));
    }
    if (const auto &tools = request.reply.tools;
        tools && tools->choice == ToolChoice::none && tools->trigger()) {
        options.banned.push_back(*tools->trigger());
    }
    return options;
}

} // namespace backplane
