// Continues many texts at once. Every step is scheduled, run and delivered.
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
// step has the next token of each answer with its draft, which is often empty, and as much of the
// prompts as then fits. When pages run out, the youngest request is preempted, and later computes
// again what it has lost.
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

        // These are totals since the start.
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
    // with a window or a recurrent state can go on only from a checkpoint. One is saved at the end
    // of each answer; and, given `ends_turn`, at the end of each prompt, after the prompt's first
    // and last turn, and where it parts from another. `clock` times steps for the drafter.
    explicit Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn = {},
                       Clock clock = std::chrono::steady_clock::now,
                       std::unique_ptr<Drafter> drafter = std::make_unique<PromptLookup>());
    ~Scheduler();

    Scheduler(const Scheduler &) = delete;
    Scheduler &operator=(const Scheduler &) = delete;

    // Throws as Engine::check_prompt does.
    Ticket add(GenerationRequest request);

    // Ends the request now, for the reason `asked`. A request that has ended is left alone.
    void cancel(Ticket ticket);

    bool is_idle() const { return running_.empty() && waiting_.empty() && in_flight_.empty(); }
    Load load() const;

    // Waits for one step, and calls the handlers. It throws only if a device fails, and may not be
    // called after that.
    void step();

private:
    struct Job {
        Ticket ticket;
        GenerationRequest request;
        Sampler sampler;
        PrefixKey text; // its tokens are the prompt, and then those that were chosen
        size_t prompt_length;
        size_t max_length;
        Outcome outcome;
        bool has_started = false;

        // These hold only while the job runs.
        uint32_t sequence = 0;
        std::set<size_t> checkpoints; // the lengths at which the sequence is to be saved

        size_t length() const { return text.tokens.size(); }
    };

    // One prediction of a step in flight.
    struct Row {
        Job *job;                       // null once the job no longer awaits it
        std::optional<int32_t> drafted; // the token that the step has in the predicted place
    };

    void admit();
    bool start(Job &job);
    bool should_follow_another(const PrefixMatch &match);
    std::set<size_t> choose_checkpoints(const PrefixMatch &match) const;
    bool make_room(std::span<const Growth> growths);

    bool can_queue_step();
    std::vector<Growth> schedule();
    std::vector<Growth> share_batch();
    bool run(std::span<const Growth> growths);
    void deliver();
    void deliver_row(Job &job, std::optional<int32_t> drafted, const Prediction &prediction);

    bool may_draft() const;
    uint32_t draft_length(const Job &job);

    void requeue(Job &job);
    void suspend(Job &job);
    void forget_rows(const Job &job);
    void end(Job &job);

    size_t pending_count(const Job &job) const;
    size_t room_ahead(const Job &job) const;

    Engine &engine_;
    Sequences &sequences_;
    std::function<bool(int32_t)> ends_turn_;
    Clock clock_;
    std::unique_ptr<Drafter> drafter_;
    PrefixCache prefixes_;
    bool needs_checkpoints_;
    std::list<Job> running_; // the oldest first
    std::list<Job> waiting_;
    std::deque<std::vector<Row>> in_flight_; // the oldest step first
    uint32_t subgraph_ = 0;                  // of the step that was scheduled last
    Ticket next_ticket_ = 0;
    Load totals_;
};

} // namespace backplane
