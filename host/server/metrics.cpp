#include "metrics.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane::server {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
    return fmt::format("# HELP backplane_{0} {2}\n# TYPE backplane_{0} {1}\n", name, type, help);
}

std::string sample(std::string_view name, auto value) {
    return fmt::format("backplane_{} {}\n", name, value);
}

} // namespace

void Histogram::observe(double seconds) {
    ++counts_[std::ranges::lower_bound(bounds, seconds) - bounds.begin()];
    sum_ += seconds;
}

std::string Histogram::text(std::string_view name, std::string_view help) const {
    std::string lines = heading(name, "histogram", help);
    uint64_t total = 0;
    for (size_t i = 0; i < counts_.size(); ++i) {
        total += counts_[i];
        const std::string bound = i < bounds.size() ? fmt::format("{}", bounds[i]) : "+Inf";
        lines += sample(fmt::format("{}_bucket{{le=\"{}\"}}", name, bound), total);
    }
    return lines + sample(fmt::format("{}_sum", name), sum_.load()) +
           sample(fmt::format("{}_count", name), total);
}

void Metrics::count_response(int status) {
    const std::lock_guard lock(mutex_);
    ++responses_[status];
}

std::string Metrics::page(const RequestQueue::Status &status) const {
    std::string text;
    const auto add = [&](std::string_view name, uint64_t value, std::string_view help) {
        text += heading(name, name.ends_with("_total") ? "counter" : "gauge", help);
        text += sample(name, value);
    };
    const Scheduler::Load &load = status.load;
    add("healthy", status.closed ? 0 : 1, "Whether requests are served.");
    add("requests_running", load.running, "Choices that are being computed.");
    add("requests_waiting", load.waiting, "Choices that wait for their turn.");
    add("held_tokens", load.held_tokens, "Tokens that running choices hold in the cache.");
    add("prompt_tokens_total", load.prompt_tokens, "Tokens of the prompts of all choices.");
    add("cached_tokens_total", load.cached_tokens, "Tokens of prompts that the cache held.");
    add("generated_tokens_total", load.generated_tokens, "Tokens of answers.");
    add("computed_tokens_total", load.computed_tokens, "Tokens that went through the model.");
    add("drafted_tokens_total", load.drafted_tokens, "Tokens that prompt lookup drafted.");
    add("accepted_tokens_total", load.accepted_tokens, "Drafted tokens that saved a step.");
    add("steps_total", load.steps, "Passes through the model.");
    add("preemptions_total", load.preemptions,
        "Times that a choice was preempted for lack of pages.");

    text += first_token.text("first_token_seconds", "Time from arrival to the first token.");
    text += between_tokens.text("inter_token_seconds", "Time between two tokens of a choice.");

    text += heading("responses_total", "counter", "HTTP responses, by status.");
    const std::lock_guard lock(mutex_);
    for (const auto &[code, count] : responses_) {
        text += sample(fmt::format("responses_total{{code=\"{}\"}}", code), count);
    }
    return text;
}

} // namespace backplane::server
