#include "completion.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane::server {
namespace {

constexpr std::chrono::milliseconds time_between_checks(100);

size_t character_count(std::string_view text) {
    return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

} // namespace

// Collects the events of all choices, until the client's thread takes them.
struct Completion::Shared {
    Shared(const CompletionRequest &request, const Tokenizer &model_tokenizer)
        : tokenizer(model_tokenizer), choices_per_prompt(request.choices_per_prompt),
          has_logprobs(request.common.logprobs.has_value()), streams(request.stream),
          progress{.deltas = std::vector<Delta>(request.choice_count())} {
        for (const TextPrompt &prompt : request.prompts) {
            offsets.insert(offsets.end(), choices_per_prompt, character_count(prompt.text));
        }
    }

    bool take(size_t choice, Event event) {
        const std::lock_guard lock(mutex);
        std::visit([&](auto &held) { add(choice, std::move(held)); }, event);
        if (streams || progress.is_done || error) {
            has_news = true;
            changed.notify_one();
        }
        return true;
    }

    void add(size_t choice, Token token) {
        Delta &delta = progress.deltas[choice];
        delta.text += token.text;
        if (has_logprobs) {
            delta.logprobs.push_back({token.sampled, std::move(token.top), offsets[choice]});
            offsets[choice] += character_count(tokenizer.piece(token.sampled.id));
        }
    }

    void add(size_t choice, const Finished &finished) {
        progress.deltas[choice].text += finished.text;
        progress.deltas[choice].finish_reason = finished.reason;
        progress.usage.generated_tokens += finished.usage.generated_tokens;
        if (choice % choices_per_prompt == 0) { // A prompt counts once.
            progress.usage.prompt_tokens += finished.usage.prompt_tokens;
            progress.usage.cached_tokens += finished.usage.cached_tokens;
        }
        progress.is_done = ++finished_count == progress.deltas.size();
        if (finished.error) {
            error = ApiError::from(finished.error);
        }
    }

    const Tokenizer &tokenizer;
    const size_t choices_per_prompt;
    const bool has_logprobs;
    const bool streams;

    std::mutex mutex; // guards what follows
    std::condition_variable changed;
    bool has_news = false;
    Progress progress;
    std::vector<size_t> offsets; // of each choice's next token
    size_t finished_count = 0;
    std::optional<ApiError> error;
};

Completion::Completion(CompletionRequest request, LoadedModel &model)
    : request_(std::move(request)), queue_(model.queue()) {
    if (request_.choice_count() > queue_.capacity()) {
        throw ApiError(400,
                       fmt::format("{} choices are more than the queue of {} holds; ask for fewer",
                                   request_.choice_count(), queue_.capacity()),
                       "n");
    }
    shared_ = std::make_shared<Shared>(request_, model.opened().tokenizer());
    std::vector<Request> requests;
    for (const TextPrompt &prompt : request_.prompts) {
        requests.emplace_back(request_.common).prompt = prompt;
    }
    try {
        tickets_ = model.submit(requests, request_.choices_per_prompt,
                                std::bind_front(&Shared::take, shared_));
    } catch (const std::invalid_argument &error) {
        throw ApiError(400, error.what());
    }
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
        Progress progress{std::vector<Delta>(request_.choice_count()), shared.progress.usage,
                          shared.progress.is_done};
        progress.deltas.swap(shared.progress.deltas);
        return progress;
    }
    return std::nullopt;
}

} // namespace backplane::server
