// A model with its tokenizer and chat template, before its weights go to any device.
#pragma once

#include "infill.hpp"
#include "lazy.hpp"
#include "model.hpp"
#include "request.hpp"

namespace backplane {

// Prompts can be made and refused with this alone, so a mistake shows before the slow part of
// loading. Any thread may use it.
class OpenedModel {
public:
    // `template_source` takes the place of the model's own chat template.
    explicit OpenedModel(Model model, std::optional<std::string> template_source = {});

    OpenedModel(const OpenedModel &) = delete;
    OpenedModel &operator=(const OpenedModel &) = delete;

    const Model &model() const { return model_; }
    const Tokenizer &tokenizer() const { return tokenizer_; }

    // Returns the tokens that end a text, in ascending order.
    const std::vector<int32_t> &end_tokens() const { return end_tokens_.get(); }

    // Throws std::runtime_error if the model has no template that can be used.
    const ChatTemplate &chat_template() const { return chat_template_.get(); }

    // Makes a prompt of raw text, in which the names of control tokens stand for those tokens. An
    // empty text gives the BOS token, or no tokens if the model has none. This and the next two
    // throw PromptTooLong for more than `context` tokens, and do so quickly for far more.
    TextPrompt raw_prompt(std::string text, size_t context = SIZE_MAX) const;

    // Returns `request` with the prompt that asks for the next answer, and with the options that
    // keep the reasoning and the calls of tools apart from it. Throws std::invalid_argument for
    // messages or tools that cannot be used, and as chat_template() does.
    Request chat_request(Request request, const std::vector<ChatMessage> &messages,
                         const ChatOptions &options, size_t context = SIZE_MAX) const;

    // Throws std::invalid_argument if the model cannot fill in the middle of a text.
    TextPrompt infill_prompt(const Infill &infill, size_t context = SIZE_MAX) const {
        return make_infill_prompt(infill, model_.metadata, tokenizer_, context);
    }

    // Returns the request's sampling options, with its seed and every token that it may not sample.
    SamplingOptions sampling_for(const Request &request) const;

    // Returns EngineOptions::candidates for an engine whose requests all sample like this one.
    uint32_t candidates_for(const Request &request) const {
        return candidates_to_rank(sampling_for(request), request.logprobs.value_or(0));
    }

private:
    Model model_;
    Tokenizer tokenizer_;
    std::shared_ptr<const ImageReader> images_; // if the model has a tower

    // Both are computed at their first use, since a plain `run` needs neither.
    Lazy<ChatTemplate> chat_template_;
    Lazy<std::vector<int32_t>> end_tokens_;
};

} // namespace backplane
