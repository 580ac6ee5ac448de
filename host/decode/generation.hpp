// A text for the Scheduler to continue, and what became of it.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "constraint.hpp"
#include "pixels.hpp"
#include "sampler.hpp"

namespace backplane {

enum class StopReason { asked, length, context_full };

struct Outcome {
    StopReason reason = StopReason::asked;
    size_t cached_tokens = 0; // of the prompt, which did not have to be computed
    std::exception_ptr error; // what choosing or handling a token threw
    size_t drafted_tokens = 0;
    size_t accepted_tokens = 0; // of those, each of which saved a step
};

// A run of positions in a prompt.
struct Span {
    std::vector<int32_t> tokens;

    // Where the tokens only stand in for other content, this hash identifies that content. Spans
    // with different digests share no cached position. Text has none.
    std::string digest;

    std::optional<ImageTile> tile; // which the tower turns into the rows of these positions
};

struct Prompt {
    Prompt(std::vector<int32_t> tokens = {}) { spans.push_back({std::move(tokens)}); }

    std::vector<Span> spans;
};

struct GenerationRequest {
    // The prompt is the whole text, with all earlier turns. What the cache still holds is not
    // computed again.
    Prompt prompt;
    size_t max_tokens = SIZE_MAX;
    SamplingOptions sampling;
    std::shared_ptr<Constraint> constraint; // optional, and for this request alone
    size_t candidates = 0;                  // the most that a handler asks a prediction for

    // If the model switches adapters, this may have a scale for each in place of its default.
    std::vector<float> adapter_scales;

    // Requests share computed tokens only with others of the same scope, so that neither
    // `cached_tokens` nor the time to the first token tells one scope about another's text.
    std::string cache_scope;

    // This optional handler receives each token of the prompt but the first, with the prediction
    // that the tokens before it gave. Such a prompt is computed whole, whatever the cache holds,
    // and also if `max_tokens` is 0.
    std::function<void(int32_t token, const Prediction &prediction)> on_prompt_token;

    // Receives each token, with the prediction that it was chosen from. Returns false to stop.
    std::function<bool(int32_t token, const Prediction &prediction)> on_token;

    // This optional handler is the last to be called. It may not throw.
    std::function<void(const Outcome &outcome)> on_end;
};

} // namespace backplane
