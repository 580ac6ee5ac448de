#include "continuation.hpp"

#include <cstdio>

#include <fmt/core.h>

#include "standard_output.hpp"

namespace backplane {
namespace {

Json best_tokens(const Prediction &prediction, size_t count) {
    Json list = Json::array();
    for (const Candidate &candidate : prediction.candidates(count)) {
        list.push_back(
            {{"id", candidate.id}, {"logprob", prediction.log_probability(candidate.logit)}});
    }
    return list;
}

double rate(size_t count, double seconds) {
    return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

} // namespace

ContinuationFlags::ContinuationFlags(CommandLine &line) {
    line.add({"-n,--n-predict", "N",
              "Tokens to generate (default: -1, until the text or the context ends)",
              [this](const std::string &text) {
                  const auto count = CommandLine::parse_value<int64_t>(text);
                  max_tokens = count < 0 ? SIZE_MAX : static_cast<size_t>(count);
              }});
    line.option("--logprobs", "K", logprobs, "With --json, the K best tokens of each step");
}

void Continuation::add(int32_t token, const Prediction &prediction, bool ends_text) {
    (steps_++ == 0 ? prompt_seconds_ : generation_seconds_) += stopwatch_.lap();
    if (ends_text) {
        return;
    }
    tokens_.push_back(token);
    if (logprob_count_ > 0) {
        logprobs_.push_back(best_tokens(prediction, logprob_count_));
    }
}

double Continuation::prompt_rate(const Outcome &outcome) const {
    return rate(prompt_.size() - outcome.cached_tokens, prompt_seconds_);
}

double Continuation::generation_rate() const {
    return rate(steps_ - 1, generation_seconds_);
}

std::string Continuation::speeds(const Outcome &outcome) const {
    const std::string drafts = outcome.drafted_tokens == 0
                                   ? ""
                                   : fmt::format(" ({} of them from {} drafted)",
                                                 outcome.accepted_tokens, outcome.drafted_tokens);
    return fmt::format("{} tokens of prompt at {:.1f} a second, {} generated at {:.1f}{}",
                       prompt_.size() - outcome.cached_tokens, prompt_rate(outcome), tokens_.size(),
                       generation_rate(), drafts);
}

Json Continuation::document(const std::string &text, const Outcome &outcome,
                            const std::vector<std::string> &devices, double load_seconds) const {
    constexpr const char *reason_names[] = {"end", "length", "context"};
    Json result{{"prompt_tokens", prompt_},
                {"tokens", tokens_},
                {"text", text},
                {"stop", reason_names[static_cast<int>(outcome.reason)]},
                {"devices", devices},
                {"timings",
                 {{"load_ms", 1000 * load_seconds},
                  {"prompt_ms", 1000 * prompt_seconds_},
                  {"prompt_per_second", prompt_rate(outcome)},
                  {"predicted_ms", 1000 * generation_seconds_},
                  {"predicted_per_second", generation_rate()},
                  {"draft_n", outcome.drafted_tokens},
                  {"draft_n_accepted", outcome.accepted_tokens}}}};
    if (logprob_count_ > 0) {
        result["logprobs"] = logprobs_;
    }
    return result;
}

bool show(std::string_view text) {
    return std::fwrite(text.data(), 1, text.size(), results()) == text.size() &&
           std::fflush(results()) == 0;
}

} // namespace backplane
