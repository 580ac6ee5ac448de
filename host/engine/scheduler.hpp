// Continues many texts at once: decides what goes into each step, and chooses their tokens.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <optional>
#include <set>

#include "engine.hpp"
#include "generation.hpp"
#include "prefix_cache.hpp"
#include "prompt_lookup.hpp"

namespace backplane {

// Requests start in the order of their arrival, from the longest prefix that the cache holds. A
// step has the next token of each answer, and as much of the prompts as then fits. When pages run
// out, the youngest request steps back, and later computes again what it has lost. An answer that
// has the engine to itself may get several tokens from a step, by drafts that the step verifies.
//
// One thread at a time may use it. Handlers may call nothing but `load`.
class Scheduler {
public:
    using Ticket = uint64_t;
    using Clock = std::function<std::chrono::steady_clock::time_point()>;

    struct Load {
        size_t running = 0;
        size_t waiting = 0;
        size_t held_tokens = 0; // by the running requests, each counted as if it shared none

        // Since the start:
        uint64_t prompt_tokens = 0;
        uint64_t cached_tokens = 0;
        uint64_t generated_tokens = 0;
        uint64_t computed_tokens = 0;
        uint64_t steps = 0;
        uint64_t preemptions = 0;
        uint64_t drafted_tokens = 0;
        uint64_t accepted_tokens = 0;
    };

    // The engine's sequences must be empty, and are so again when the scheduler is gone. A model
    // with a window or a recurrent state can go on only from where it was saved. That is at the end
    // of each answer; and, given `ends_turn`, at the end of each prompt, after the prompt's first
    // and last turn, and where it parts from another. `clock` tells whether drafts pay.
    explicit Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn = {},
                       Clock clock = std::chrono::steady_clock::now);
    ~Scheduler();

    Scheduler(const Scheduler &) = delete;
    Scheduler &operator=(const Scheduler &) = delete;

    // Throws as Engine::check_prompt does.
    Ticket add(GenerationRequest request);

    // Ends the request now, for the reason `asked`. One that has ended is left alone.
    void cancel(Ticket ticket);

    bool is_idle() const { return running_.empty() && waiting_.empty() && in_flight_.empty(); }
    Load load() const;

    // Waits for one step, and calls the handlers. It throws only if a device fails, and may not be
    // called after that.
    void step();

    // Adds a request and steps until all have ended. Throws the request's error, if it has one.
    // `is_cancelled` is asked before each step, and ends the request as its handler could.
    Outcome generate(GenerationRequest request, const std::function<bool()> &is_cancelled = {});

private:
    struct Job {
        Ticket ticket;
        GenerationRequest request;
        Sampler sampler;
        std::vector<int32_t> tokens; // the prompt, and then those that were chosen
        size_t last_length;          // that `tokens` may reach
        Outcome outcome;
        bool has_started = false;

        // While it runs:
        uint32_t sequence = 0;
        std::set<size_t> save_at; // lengths of the sequence

        // Of `tokens`, if the last one was chosen while drafting was possible.
        std::optional<Repetition> repetition;
    };

    // For each prediction of a step, the job that awaits it, or null if it no longer does.
    using Rows = std::vector<Job *>;

    void admit();
    bool start(Job &job);
    bool should_follow_another(const Job &job, const PrefixMatch &match);
    std::set<size_t> lengths_to_save(const PrefixMatch &match) const;
    bool make_room(std::span<const Growth> growths);

    void plain_step(bool may_run_ahead);
    std::vector<Growth> plan_step() const;
    bool submit();
    void collect();
    bool deliver(Job &job, const Prediction &prediction, std::optional<int32_t> drafted = {});

    bool may_draft() const;
    uint32_t draft_length(const Job &job) const;
    void drafting_step(Job &job, uint32_t length);
    void append(Job &job, int32_t token);

    void suspend(Job &job);
    void forget_rows(const Job &job);
    void end(Job &job);

    size_t unfed_count(const Job &job) const;
    bool needs_all_logits(const Job &job) const;
    size_t awaited_row(const Job &job) const;
    bool can_run_ahead() const;
    bool saves_within_prompts() const;

    Engine &engine_;
    Sequences &sequences_;
    std::function<bool(int32_t)> ends_turn_;
    Clock clock_;
    PrefixCache prefixes_;
    DraftAccounts accounts_;
    std::list<Job> running_; // the oldest first
    std::list<Job> waiting_;
    std::deque<Rows> in_flight_;
    Ticket next_ticket_ = 0;
    Load totals_;
};

} // namespace backplane
