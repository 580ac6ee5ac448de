// Continues one sequence, token by token.
#pragma once

#include "engine.hpp"
#include "sampler.hpp"

namespace backplane {

struct GenerationRequest {
    std::span<const int32_t> prompt; // appended to what the sequence already holds
    size_t max_tokens = SIZE_MAX;
    Logits logits = Logits::best_only;
    uint32_t sequence = 0;
};

enum class StopReason { asked, length, context_full };

// Receives each token, with the prediction that it was chosen from. Returns false to stop.
using TokenHandler = std::function<bool(int32_t token, const Prediction &prediction)>;

// Afterwards the sequence holds every token but the last one handed out.
StopReason generate(Engine &engine, Sampler &sampler, const GenerationRequest &request,
                    const TokenHandler &handle);

} // namespace backplane
