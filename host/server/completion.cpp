#include "completion.hpp"

#include <fmt/core.h>

namespace backplane::server {
namespace {

constexpr std::chrono::milliseconds time_between_checks(100);

// Sets the seeds of one request's choices far from those that people give to other requests.
constexpr uint32_t seed_stride = 0x9e3779b9;

} // namespace

struct Completion::Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Choice> choices;
    size_t ended = 0;
    bool has_news = false;
    Usage usage;
    std::optional<ApiError> error;

    void announce() {
        has_news = true;
        changed.notify_one();
    }
};

Completion::Completion(CompletionRequest request, const Tokenizer &tokenizer,
                       SchedulerThread &scheduler)
    : request_(std::move(request)), scheduler_(scheduler), shared_(std::make_shared<Shared>()) {
    if (request_.choice_count() > scheduler.capacity()) {
        throw ApiError(400,
                       fmt::format("{} choices are more than the queue of {} holds; ask for fewer",
                                   request_.choice_count(), scheduler.capacity()),
                       "n");
    }
    for (const Prompt &prompt : request_.prompts) {
        shared_->usage.prompt_tokens += prompt.tokens.size();
    }
    std::vector<GenerationRequest> requests;
    for (size_t choice = 0; choice < request_.choice_count(); ++choice) {
        shared_->choices.emplace_back(request_, request_.prompt_of(choice), tokenizer);
        requests.push_back(make_request(choice));
    }
    tickets_ = scheduler.add(std::move(requests));
}

GenerationRequest Completion::make_request(size_t choice) const {
    const auto repeat = static_cast<uint32_t>(choice % request_.choices_per_prompt);
    GenerationRequest request{.prompt = request_.prompt_of(choice).tokens,
                              .max_tokens = request_.max_tokens,
                              .sampling = request_.sampling,
                              .candidates = request_.logprobs.value_or(0)};
    request.sampling.seed += repeat * seed_stride;

    request.on_token = [shared = shared_, choice,
                        streams = request_.stream](int32_t token, const Prediction &prediction) {
        const std::lock_guard lock(shared->mutex);
        ++shared->usage.completion_tokens;
        if (streams) {
            shared->announce();
        }
        return shared->choices[choice].push(token, prediction);
    };
    request.on_end = [shared = shared_, choice, repeat,
                      streams = request_.stream](const Outcome &outcome) {
        const std::lock_guard lock(shared->mutex);
        shared->choices[choice].finish(outcome.reason);
        shared->usage.cached_tokens += repeat == 0 ? outcome.cached_tokens : 0;
        if (outcome.error) {
            shared->error = ApiError::from(outcome.error);
        }
        if (++shared->ended == shared->choices.size() || streams || outcome.error) {
            shared->announce();
        }
    };
    return request;
}

std::optional<Progress> Completion::next(const std::function<bool()> &has_left) {
    Shared &shared = *shared_;
    while (!has_left()) {
        std::unique_lock lock(shared.mutex);
        if (!shared.changed.wait_for(lock, time_between_checks, [&] { return shared.has_news; })) {
            continue;
        }
        if (shared.error) {
            throw ApiError(*shared.error);
        }
        shared.has_news = false;
        Progress progress{.usage = shared.usage, .is_done = shared.ended == shared.choices.size()};
        std::ranges::transform(shared.choices, std::back_inserter(progress.deltas), &Choice::take);
        return progress;
    }
    return std::nullopt;
}

} // namespace backplane::server
