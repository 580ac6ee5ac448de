// Continuing a text.
#include <algorithm>
#include <cmath>

#include "boundary.hpp"
#include "handles.hpp"
#include "reasoning_splitter.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

SamplingOptions sampling_of(const bp_request &request) {
    for (const float number :
         {request.temperature, request.top_p, request.min_p, request.repeat_penalty,
          std::abs(request.presence_penalty), std::abs(request.frequency_penalty)}) {
        if (!std::isfinite(number) || number < 0) {
            throw std::invalid_argument("the numbers of bp_request must be finite, and only "
                                        "presence_penalty and frequency_penalty may be negative");
        }
    }
    return {.temperature = request.temperature,
            .top_k = request.top_k,
            .top_p = request.top_p == 0 ? 1 : request.top_p,
            .min_p = request.min_p,
            .repeat_penalty = request.repeat_penalty == 0 ? 1 : request.repeat_penalty,
            .repeat_window = request.repeat_window == 0 ? SamplingOptions().repeat_window
                                                        : request.repeat_window,
            .seed = request.seed,
            .presence_penalty = request.presence_penalty,
            .frequency_penalty = request.frequency_penalty};
}

// Turns tokens into chunks for the caller.
class Delivery {
public:
    Delivery(const Tokenizer &tokenizer, const bp_request &request)
        : tokenizer_(tokenizer), request_(request) {
        if ((request.flags & BP_GENERATE_SPLIT_REASONING) != 0) {
            std::string prompt;
            for (const int32_t token : std::span(request.prompt, request.prompt_count)) {
                prompt += tokenizer.spelling(token);
            }
            splitter_.emplace(tokenizer, prompt);
        }
    }

    bool take(int32_t token) {
        has_ended_ = tokenizer_.ends_generation(token);
        if (has_ended_) {
            return false;
        }
        ++count_;
        return send(token, splitter_ ? splitter_->push(token)
                                     : ReplyText{.answer = stream_.push(tokenizer_.piece(token))});
    }

    bp_outcome finish(const Outcome &outcome) {
        const ReplyText rest =
            splitter_ ? splitter_->finish() : ReplyText{.answer = stream_.finish()};
        if (is_wanted_ && !(rest.answer.empty() && rest.reasoning.empty())) {
            send(-1, rest);
        }
        uint32_t stop = has_ended_ ? BP_STOP_END : BP_STOP_CANCELLED;
        if (outcome.reason != StopReason::asked) {
            stop = outcome.reason == StopReason::length ? BP_STOP_LENGTH : BP_STOP_CONTEXT;
        }
        return {sizeof(bp_outcome), stop, static_cast<uint32_t>(outcome.cached_tokens), count_};
    }

private:
    bool send(int32_t token, const ReplyText &text) {
        const bp_chunk chunk{.struct_size = sizeof(bp_chunk),
                             .token = token,
                             .text = text.answer.c_str(),
                             .text_size = text.answer.size(),
                             .reasoning = text.reasoning.c_str(),
                             .reasoning_size = text.reasoning.size()};
        is_wanted_ = !request_.on_chunk || request_.on_chunk(request_.context, &chunk);
        return is_wanted_;
    }

    const Tokenizer &tokenizer_;
    const bp_request &request_;
    std::optional<ReasoningSplitter> splitter_;
    Utf8Stream stream_;
    uint32_t count_ = 0;
    bool has_ended_ = false;
    bool is_wanted_ = true;
};

class ExclusiveUse {
public:
    explicit ExclusiveUse(std::atomic<bool> &is_taken) : is_taken_(is_taken) {
        if (is_taken_.exchange(true)) {
            throw std::logic_error("the model is generating already; wait for that call to return");
        }
    }
    ~ExclusiveUse() { is_taken_ = false; }
    ExclusiveUse(const ExclusiveUse &) = delete;
    ExclusiveUse &operator=(const ExclusiveUse &) = delete;

private:
    std::atomic<bool> &is_taken_;
};

bp_outcome generate(bp_model &model, const bp_request &request) {
    const uint32_t earlier_cancellations = model.cancellations;
    check_flags(request.flags, BP_GENERATE_SPLIT_REASONING);
    require(request.prompt || request.prompt_count == 0, "the prompt");
    const ExclusiveUse use(model.is_generating);
    if (!model.scheduler.is_idle()) {
        throw std::runtime_error("a device has failed; free the model and load it again");
    }

    Delivery delivery(model.tokenizer, request);
    const auto is_cancelled = [&] { return model.cancellations != earlier_cancellations; };
    return delivery.finish(model.scheduler.generate(
        {.prompt = {request.prompt, request.prompt + request.prompt_count},
         .max_tokens = request.max_tokens == 0 ? SIZE_MAX : request.max_tokens,
         .sampling = sampling_of(request),
         .on_token = [&](int32_t token, const Prediction &) { return delivery.take(token); }},
        is_cancelled));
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
                                     read_struct(&required(request, "the request"), "bp_request"));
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
