// What a front end asks of a model, and the events that it gets back.
#pragma once

#include <exception>
#include <variant>

#include "chat_template.hpp"
#include "reply_decoder.hpp"
#include "sampler.hpp"

namespace backplane {

struct Request {
    // The whole text, with all earlier turns. What the cache still holds is not computed again.
    TextPrompt prompt;

    // The tokens of an answer that an earlier request left unfinished. This one goes on after them,
    // and gives only the text that the earlier one's Token events have not given.
    std::vector<int32_t> resumed;

    size_t max_tokens = SIZE_MAX;
    SamplingOptions sampling;
    bool draws_seed = false;         // takes a random seed in place of `sampling.seed`
    bool ignores_end_tokens = false; // never samples a token that ends the text
    ReplyOptions reply;
    std::string cache_scope; // requests share cached prefixes only within one scope

    // If the model switches adapters, this may have a scale for each in place of its default.
    std::vector<float> adapter_scales;

    // If this is set, each Token event has its log-probability, and this many of the most likely
    // tokens.
    std::optional<size_t> logprobs;
    bool scores_prompt = false; // gives a PromptScores event, with as many tokens as `logprobs`

    // The answer must follow this grammar. It holds from the end of the reasoning on, if that is
    // split off, and does not apply to calls of tools.
    std::optional<GrammarSource> grammar;

    // Reasoning that has this many tokens is ended for the model, which then answers.
    std::optional<size_t> reasoning_budget;
};

// Leaves a chat model's reasoning in the text of its answer, unless something needs to know where
// the reasoning ends.
inline void keep_reasoning_in_answer(Request &request) {
    if (!request.reply.tools && !request.grammar && !request.reasoning_budget) {
        request.reply.splits_reasoning = false;
    }
}

// The log-probability is the model's own, before biases, penalties and temperature.
struct ScoredToken {
    int32_t id = 0;
    float logprob = 0;
};

// The model has generated a token. One that ends the text gets no event.
struct Token {
    ScoredToken sampled;
    std::vector<ScoredToken> top; // the most likely first
    ReplyText text;               // what this token completes, which may be nothing
};

// Comes before the first Token event. Only LoadedModel::submit passes it on.
struct PromptScores {
    std::vector<Token> tokens; // all but the first, which nothing predicts; their `text` is empty
};

enum class FinishReason { end_token, stop_string, max_tokens, context_full, cancelled };

struct Usage {
    size_t prompt_tokens = 0;
    size_t cached_tokens = 0;    // of the prompt, which did not have to be computed
    size_t generated_tokens = 0; // including one that ended the text
    size_t reasoning_tokens = 0; // of the generated ones
    size_t drafted_tokens = 0;
    size_t accepted_tokens = 0;    // of the drafted ones, each of which saved a step
    double prompt_seconds = 0;     // from the request's arrival to its first token
    double generation_seconds = 0; // from the first token to the last
};

// The last event of every answer.
struct Finished {
    FinishReason reason = FinishReason::cancelled;
    ReplyText text; // what was held back until now
    Usage usage;
    std::exception_ptr error; // if it is set, the answer failed and `reason` means nothing

    std::string stop;               // the stop string that the answer met
    bool ends_with_calls = false;   // the model has written whole calls, and waits for the results
    std::optional<Token> end_token; // the one that ended the text, if `logprobs` was set
};

using Event = std::variant<Token, Finished, PromptScores>;

} // namespace backplane
