// Continuing a text.
#include <algorithm>

#include "boundary.hpp"
#include "handles.hpp"
#include "sampling_values.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

std::optional<GrammarSource> read_grammar(const bp_request &given) {
    using Kind = GrammarSource::Kind;
    constexpr Kind kinds[] = {Kind::gbnf, Kind::json_schema, Kind::lark, Kind::regex};
    check_enumerator(given.grammar_kind, std::size(kinds), "grammar_kind");
    if (!given.grammar) {
        return std::nullopt;
    }
    return GrammarSource{kinds[given.grammar_kind], given.grammar};
}

Request read_request(const bp_request &given, const Tokenizer &tokenizer) {
    check_flags(given.flags, BP_GENERATE_SPLIT_REASONING);
    require(given.prompt || given.prompt_count == 0, "the prompt");
    // These can throw, and g++ 12 would then destroy the braced members before them twice.
    std::vector<std::string> stops = read_strings(given.stop);
    std::optional<GrammarSource> grammar = read_grammar(given);
    Request request{
        .prompt = {.tokens = {given.prompt, given.prompt + given.prompt_count}},
        .max_tokens = given.max_tokens == 0 ? SIZE_MAX : given.max_tokens,
        .sampling = {.temperature = given.temperature,
                     .top_k = given.top_k,
                     .top_p = given.top_p == 0 ? 1 : given.top_p,
                     .min_p = given.min_p,
                     .repeat_penalty = given.repeat_penalty == 0 ? 1 : given.repeat_penalty,
                     .repeat_window = given.repeat_window == 0 ? SamplingOptions().repeat_window
                                                               : given.repeat_window,
                     .seed = given.seed,
                     .presence_penalty = given.presence_penalty,
                     .frequency_penalty = given.frequency_penalty},
        .reply = {.splits_reasoning = (given.flags & BP_GENERATE_SPLIT_REASONING) != 0,
                  .stops = std::move(stops)},
        .logprobs = given.top_logprobs,
        .grammar = std::move(grammar)};
    check_sampling(request.sampling);
    if (request.reply.splits_reasoning) { // The prompt may have opened the reasoning.
        for (const int32_t token : request.prompt.tokens) {
            request.prompt.text += tokenizer.spelling(token);
        }
    }
    return request;
}

// Returns whether the caller wants more.
bool send_chunk(const bp_request &request, const Token &token) {
    std::vector<int32_t> top_tokens;
    std::vector<float> top_logprobs;
    for (const auto &[id, logprob] : token.top) {
        top_tokens.push_back(id);
        top_logprobs.push_back(logprob);
    }
    const bp_chunk chunk{.struct_size = sizeof(bp_chunk),
                         .token = token.sampled.id,
                         .text = token.text.answer.c_str(),
                         .text_size = token.text.answer.size(),
                         .reasoning = token.text.reasoning.c_str(),
                         .reasoning_size = token.text.reasoning.size(),
                         .logprob = token.sampled.logprob,
                         .top_count = static_cast<uint32_t>(token.top.size()),
                         .top_tokens = top_tokens.data(),
                         .top_logprobs = top_logprobs.data()};
    return !request.on_chunk || request.on_chunk(request.context, &chunk);
}

uint32_t stop_code(FinishReason reason) {
    switch (reason) {
    case FinishReason::end_token:
        return BP_STOP_END;
    case FinishReason::stop_string:
        return BP_STOP_STRING;
    case FinishReason::max_tokens:
        return BP_STOP_LENGTH;
    case FinishReason::context_full:
        return BP_STOP_CONTEXT;
    case FinishReason::cancelled:
        break;
    }
    return BP_STOP_CANCELLED;
}

// Refuses a call that comes from a callback of the same model's bp_generate.
class ReentryGuard {
public:
    explicit ReentryGuard(const bp_model &model) : model_(model), outer_(innermost) {
        for (const ReentryGuard *call = outer_; call; call = call->outer_) {
            if (&call->model_ == &model) {
                throw std::logic_error("the model is generating already on this thread; call "
                                       "bp_generate outside its callbacks");
            }
        }
        innermost = this;
    }
    ~ReentryGuard() { innermost = outer_; }
    ReentryGuard(const ReentryGuard &) = delete;
    ReentryGuard &operator=(const ReentryGuard &) = delete;

private:
    static inline thread_local const ReentryGuard *innermost = nullptr;

    const bp_model &model_;
    const ReentryGuard *outer_;
};

// A model whose device has failed, or whose file has changed, gives that cause to every later call.
void require_working(bp_model &model) {
    if (const std::exception_ptr closed = model.generator().queue().status().closed) {
        try {
            std::rethrow_exception(closed);
        } catch (const QueueClosed &cause) {
            throw std::runtime_error(
                std::string("free the model, which an earlier failure has stopped: ") +
                cause.what());
        }
    }
}

bp_outcome generate(bp_model &model, const bp_request &given) {
    const uint32_t earlier_cancellations = model.cancellations;
    Request request = read_request(given, model.opened.tokenizer());
    if (given.images && given.images->model != &model) {
        throw std::invalid_argument("the request's images were read for another model; apply this "
                                    "model's chat template to them");
    }
    request.prompt.images = given.images ? given.images->tiles : PromptTiles();
    if (const float *scales = given.adapter_scales) {
        request.adapter_scales.assign(scales, scales + model.opened.model().adapters.size());
    }
    const ReentryGuard guard(model);
    require_working(model);

    uint32_t count = 0;
    const Finished finished = model.generator().generate(
        request,
        [&](const Token &token) {
            ++count;
            return send_chunk(given, token);
        },
        [&] { return model.cancellations != earlier_cancellations; });
    if (!finished.text.is_empty()) {
        send_chunk(given, {.sampled = {.id = -1}, .text = finished.text});
    }
    return {sizeof(bp_outcome), stop_code(finished.reason),
            static_cast<uint32_t>(finished.usage.cached_tokens), count};
}

} // namespace

bp_status bp_generate(bp_model *model, const bp_request *request, bp_outcome *outcome,
                      bp_error *error) {
    return guarded(error, [&] {
        if (outcome) {
            check_size(outcome, std::min<size_t>(outcome->struct_size, sizeof(bp_outcome)),
                       sizeof(bp_outcome), "bp_outcome");
        }
        bp_outcome result = generate(required(model, "the model"),
                                     read_struct(&required(request, "the request"), "bp_request",
                                                 offsetof(bp_request, stop)));
        if (outcome) {
            result.struct_size = outcome->struct_size;
            *outcome = result;
        }
    });
}

void bp_cancel(bp_model *model) {
    if (model) {
        ++model->cancellations;
    }
}
