#include "loaded_model.hpp"

#include <algorithm>
#include <chrono>
#include <deque>

namespace backplane {
namespace {

// This keeps the seeds of one request's answers far from those that people give to other requests.
constexpr uint32_t seed_stride = 0x9e3779b9;

// Turns what the scheduler reports of one answer into events.
class Answer {
public:
    Answer(const Request &request, const Tokenizer &tokenizer, std::function<bool(Event)> on_event)
        : tokenizer_(tokenizer), on_event_(std::move(on_event)),
          decoder_(tokenizer, request.prompt.text, request.reply), logprobs_(request.logprobs),
          usage_{.prompt_tokens = request.prompt.tokens.size() + request.resumed.size()} {
        for (const int32_t token : request.resumed) {
            decoder_.push(token);
        }
        resumed_reasoning_tokens_ = decoder_.reasoning_tokens();
        if (request.scores_prompt) {
            prompt_scores_.emplace();
        }
    }

    void add_prompt_token(int32_t id, const Prediction &prediction) {
        prompt_scores_->tokens.push_back(scored(id, prediction));
    }

    // Returns whether the answer goes on.
    bool add(int32_t id, const Prediction &prediction) {
        send_prompt_scores();
        count_token();
        has_ended_ = tokenizer_.ends_generation(id);
        Token token = logprobs_ ? scored(id, prediction) : Token{.sampled = {id}};
        if (has_ended_) {
            end_token_ = logprobs_ ? std::optional(std::move(token)) : std::nullopt;
            return false;
        }
        token.text = decoder_.push(id);
        return on_event_(std::move(token)) && !decoder_.has_stopped();
    }

    void finish(const Outcome &outcome) {
        usage_.cached_tokens = outcome.cached_tokens;
        usage_.drafted_tokens = outcome.drafted_tokens;
        usage_.accepted_tokens = outcome.accepted_tokens;
        usage_.reasoning_tokens = decoder_.reasoning_tokens() - resumed_reasoning_tokens_;
        if (!outcome.error) {
            send_prompt_scores();
        }
        ReplyText text = decoder_.finish(); // which may complete a stop string
        on_event_(Finished{.reason = reason_for(outcome),
                           .text = std::move(text),
                           .usage = usage_,
                           .error = outcome.error,
                           .stop = decoder_.stop(),
                           .ends_with_calls = has_ended_ && decoder_.has_whole_calls(),
                           .end_token = std::move(end_token_)});
    }

private:
    using Clock = std::chrono::steady_clock;

    Token scored(int32_t id, const Prediction &prediction) const {
        Token token{.sampled = {id, prediction.score(id)}};
        for (const Candidate &candidate : prediction.candidates(logprobs_.value_or(0))) {
            token.top.push_back({candidate.id, prediction.log_probability(candidate.logit)});
        }
        return token;
    }

    void send_prompt_scores() {
        if (prompt_scores_) {
            on_event_(*std::exchange(prompt_scores_, std::nullopt));
        }
    }

    void count_token() {
        const double seconds = std::chrono::duration<double>(Clock::now() - arrival_).count();
        if (usage_.generated_tokens++ == 0) {
            usage_.prompt_seconds = seconds;
        }
        usage_.generation_seconds = seconds - usage_.prompt_seconds;
    }

    FinishReason reason_for(const Outcome &outcome) const {
        if (decoder_.has_stopped()) {
            return FinishReason::stop_string;
        }
        if (outcome.reason == StopReason::asked) {
            return has_ended_ ? FinishReason::end_token : FinishReason::cancelled;
        }
        return outcome.reason == StopReason::length ? FinishReason::max_tokens
                                                    : FinishReason::context_full;
    }

    const Tokenizer &tokenizer_;
    std::function<bool(Event)> on_event_;
    ReplyDecoder decoder_;
    std::optional<size_t> logprobs_;
    std::optional<PromptScores> prompt_scores_; // until they are sent
    std::optional<Token> end_token_;
    size_t resumed_reasoning_tokens_ = 0;
    Usage usage_;
    Clock::time_point arrival_ = Clock::now();
    bool has_ended_ = false;
};

// Carries an answer's events from the thread that runs a step to the one that waits for them.
class EventBuffer {
public:
    void push(Event event) {
        const std::lock_guard lock(mutex_);
        events_.push_back(std::move(event));
    }

    // Returns false if there is no event.
    bool pop(Event &event) {
        const std::lock_guard lock(mutex_);
        if (events_.empty()) {
            return false;
        }
        event = std::move(events_.front());
        events_.pop_front();
        return true;
    }

private:
    std::mutex mutex_;
    std::deque<Event> events_;
};

// Cuts the prompt at the runs of tokens that stand for its tiles.
Prompt spans_of(const Request &request) {
    const auto &[tiles, filler] = request.prompt.images;
    Prompt prompt;
    prompt.spans.clear();
    auto next = request.prompt.tokens.begin();
    const auto end = request.prompt.tokens.end();
    for (const ImageTile &tile : tiles) {
        const auto run = std::find(next, end, filler);
        const auto length = static_cast<ptrdiff_t>(tile.tokens.area());
        if (end - run < length) {
            throw std::invalid_argument("the prompt lacks the tokens of one of its images");
        }
        prompt.spans.push_back({{next, run}});
        next = run + length;
        prompt.spans.push_back({{run, next}, tile.digest, tile});
    }
    prompt.spans.push_back({{next, end}});
    std::ranges::copy(request.resumed, std::back_inserter(prompt.spans.back().tokens));
    return prompt;
}

// A request that was running when a device failed gets that failure itself.
[[noreturn]] void throw_cause(const std::exception_ptr &error) {
    try {
        std::rethrow_exception(error);
    } catch (const QueueClosed &closed) {
        std::rethrow_exception(closed.device_failure ? closed.device_failure : error);
    }
}

} // namespace

LoadedModel::LoadedModel(const OpenedModel &opened, Engine &engine, size_t capacity)
    : opened_(opened), engine_(engine), constraints_([&opened, &engine] {
          return ReplyConstraints(opened.tokenizer(), opened.end_tokens(),
                                  engine.vocabulary_size());
      }),
      queue_(
          engine, [&opened](int32_t token) { return opened.tokenizer().ends_generation(token); },
          capacity) {}

ReplyConstraints::Maker LoadedModel::constraints_for(const Request &request) const {
    const ReplyRules rules{request.grammar, request.reasoning_budget};
    if (!ReplyConstraints::are_needed(request.reply, rules)) {
        return [](const GrammarBudget &) { return nullptr; };
    }
    return [&request, start = constraints_.get().prepare(request.prompt.text, request.reply,
                                                         rules)](const GrammarBudget &budget) {
        std::unique_ptr<Constraint> constraint = start(budget);
        for (const int32_t token : request.resumed) {
            constraint->mask();
            constraint->accept(token);
        }
        return constraint;
    };
}

std::vector<RequestQueue::Ticket> LoadedModel::submit(std::span<const Request> requests,
                                                      size_t answers_each,
                                                      const EventHandler &on_event) {
    std::vector<GenerationRequest> queued;
    const GrammarBudget budget = make_grammar_budget();
    for (const Request &request : requests) {
        const Prompt prompt = spans_of(request);
        SamplingOptions sampling = opened_.sampling_for(request);
        const ReplyConstraints::Maker make_constraint = constraints_for(request);

        for (size_t repeat = 0; repeat < answers_each; ++repeat, sampling.seed += seed_stride) {
            const std::shared_ptr<Constraint> constraint = make_constraint(budget);
            const auto answer = std::make_shared<Answer>(request, opened_.tokenizer(),
                                                         std::bind_front(on_event, queued.size()));
            queued.push_back({.prompt = prompt,
                              .max_tokens = request.max_tokens,
                              .sampling = sampling,
                              .constraint = constraint,
                              .candidates = request.logprobs.value_or(0),
                              .adapter_scales = request.adapter_scales,
                              .cache_scope = request.cache_scope,
                              .on_token = std::bind_front(&Answer::add, answer),
                              .on_end = std::bind_front(&Answer::finish, answer)});
            if (request.scores_prompt) {
                queued.back().on_prompt_token = std::bind_front(&Answer::add_prompt_token, answer);
            }
        }
    }
    return queue_.add(std::move(queued));
}

Finished LoadedModel::generate(const Request &request,
                               const std::function<bool(const Token &)> &on_token,
                               const std::function<bool()> &is_cancelled) {
    const auto events = std::make_shared<EventBuffer>();
    const auto tickets = submit({&request, 1}, 1, [events](size_t, Event event) {
        events->push(std::move(event));
        return true;
    });

    // Other threads' steps may have generated more tokens by the time that this one cancels. Those
    // are dropped, and so is the text that was held back after them.
    bool has_cancelled = false;
    bool drops_text = false;
    std::exception_ptr handler_error;
    const auto must_cancel = [&] {
        return !has_cancelled && (drops_text || (is_cancelled && is_cancelled()));
    };
    for (Event event;;) {
        if (must_cancel()) {
            has_cancelled = true;
            queue_.cancel(tickets);
        }
        bool has_event = false;
        queue_.work_until([&] { return (has_event = events->pop(event)) || must_cancel(); });
        if (!has_event || std::holds_alternative<PromptScores>(event)) {
            continue;
        }
        if (Finished *finished = std::get_if<Finished>(&event)) {
            if (handler_error || finished->error) {
                throw_cause(handler_error ? handler_error : finished->error);
            }
            return drops_text ? Finished{.usage = finished->usage} : std::move(*finished);
        }
        try {
            drops_text = has_cancelled || !on_token(std::get<Token>(event));
        } catch (...) {
            handler_error = std::current_exception();
            drops_text = true;
        }
    }
}

} // namespace backplane
