#include "continuation.hpp"

#include <fmt/core.h>

namespace backplane {
namespace {

double rate(size_t count, double seconds) {
    return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

double prompt_rate(const Usage &usage) {
    return rate(usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds);
}

// The first token comes from the prompt's step, so it does not count.
double generation_rate(const Usage &usage) {
    return rate(usage.generated_tokens - 1, usage.generation_seconds);
}

const char *name_of(FinishReason reason) {
    switch (reason) {
    case FinishReason::end_token:
        return "end";
    case FinishReason::stop_string:
        return "string";
    case FinishReason::max_tokens:
        return "length";
    case FinishReason::context_full:
        return "context";
    case FinishReason::cancelled:
        break;
    }
    return "interrupted";
}

} // namespace

ContinuationFlags::ContinuationFlags(CommandLine &line, const EscapeFlags &escapes)
    : sampling_(line, escapes), grammar_(line) {
    line.option("--logprobs", "K", logprobs_, "With --json, the K best tokens of each step");
}

Request ContinuationFlags::request_for(const OpenedModel &model) const {
    Request request = sampling_.request_for(model.model());
    request.logprobs = logprobs_ == 0 ? std::nullopt : std::optional<size_t>(logprobs_);
    grammar_.apply(model, request);
    return request;
}

void Continuation::add(const Token &token) {
    tokens.push_back(token.sampled.id);
    text += token.text;
    if (has_logprobs) {
        Json &list = logprobs.emplace_back(Json::array());
        for (const auto &[id, logprob] : token.top) {
            list.push_back({{"id", id}, {"logprob", logprob}});
        }
    }
}

void Continuation::finish(const Finished &finished) {
    text += finished.text;
    reason = finished.reason;
    usage = finished.usage;
}

std::string Continuation::speeds() const {
    const std::string drafts = usage.drafted_tokens == 0
                                   ? ""
                                   : fmt::format(" ({} of them from {} drafted)",
                                                 usage.accepted_tokens, usage.drafted_tokens);
    return fmt::format("{} tokens of prompt at {:.1f} a second, {} generated at {:.1f}{}",
                       usage.prompt_tokens - usage.cached_tokens, prompt_rate(usage), tokens.size(),
                       generation_rate(usage), drafts);
}

Json Continuation::document(const std::vector<std::string> &devices, double load_seconds) const {
    Json result{{"prompt_tokens", prompt},
                {"tokens", tokens},
                {"text", text.answer},
                {"stop", name_of(reason)},
                {"devices", devices},
                {"timings",
                 {{"load_ms", 1000 * load_seconds},
                  {"prompt_ms", 1000 * usage.prompt_seconds},
                  {"prompt_per_second", prompt_rate(usage)},
                  {"predicted_ms", 1000 * usage.generation_seconds},
                  {"predicted_per_second", generation_rate(usage)},
                  {"draft_n", usage.drafted_tokens},
                  {"draft_n_accepted", usage.accepted_tokens}}}};
    if (has_logprobs) {
        result["logprobs"] = logprobs;
    }
    return result;
}

} // namespace backplane
