#include "generation.hpp"

#include <fmt/core.h>

namespace backplane {

StopReason generate(Engine &engine, Sampler &sampler, const GenerationRequest &request,
                    const TokenHandler &handle) {
    const uint32_t sequence = request.sequence;
    const size_t prompt_end = engine.length(sequence) + request.prompt.size();
    if (prompt_end > engine.context()) {
        throw std::length_error(fmt::format(
            "the prompt has {} tokens, but the context holds {}; shorten it or raise -c",
            prompt_end, engine.context()));
    }
    if (request.max_tokens == 0) {
        return StopReason::length;
    }
    const auto submit = [&](int32_t token) {
        const Feed feed{sequence, {&token, 1}};
        engine.submit({&feed, 1}, request.logits);
    };

    std::vector<int32_t> history(request.prompt.begin(), request.prompt.end());
    Prediction prediction = engine.prefill(sequence, request.prompt, request.logits);
    bool next_is_queued = false;
    for (size_t count = 1;; ++count) {
        const auto length = static_cast<uint32_t>(prompt_end + count - 1);
        const int32_t token = sampler.choose(prediction, history);
        history.push_back(token);
        const bool goes_on = handle(token, prediction);

        // A step that ran ahead took the model's best token for granted.
        if (next_is_queued && (!goes_on || token != prediction.best())) {
            engine.wait();
            engine.truncate(sequence, length);
            next_is_queued = false;
        }
        if (!goes_on) {
            return StopReason::asked;
        }
        if (count == request.max_tokens) {
            return StopReason::length;
        }
        if (length == engine.context()) {
            return StopReason::context_full;
        }

        if (!next_is_queued) {
            submit(token);
        }
        next_is_queued = engine.can_run_ahead() && sampler.is_greedy() &&
                         count + 1 < request.max_tokens && length + 1 < engine.context();
        if (next_is_queued) {
            submit(BP_PREVIOUS_CHOICE(0));
        }
        prediction = engine.wait().front();
    }
}

} // namespace backplane
