// Continues many texts at once. Every step is scheduled, run, sampled and delivered.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <optional>
#include <set>
#include <unordered_map>

#include "drafter.hpp"
#include "engine.hpp"
#include "generation.hpp"
#include "prefix_cache.hpp"
#include "step_budget.hpp"
#include "worker_pool.hpp"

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
    // and last turn, and where it parts from another. `clock` times the steps, and a
    // `drafter` takes the place of the engine's own ways of drafting.
    explicit Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn = {},
                       StepClock clock = std::chrono::steady_clock::now,
                       std::unique_ptr<Drafter> drafter = {});
    ~Scheduler();

    Scheduler(const Scheduler &) = delete;
    Scheduler &operator=(const Scheduler &) = delete;

    // Throws std::bad_alloc or as Engine::check_prompt does, and has then changed nothing.
    Ticket add(GenerationRequest request);

    // Ends the request now, for the reason `asked`. A request that has ended is left alone.
    void cancel(Ticket ticket);

    bool is_idle() const { return running_.empty() && waiting_.empty() && in_flight_.empty(); }
    Load load() const;

    // Waits for one step, and calls the handlers. A failed allocation ends one request. It throws
    // only if a device fails, and may not be called after that.
    void step();

private:
    struct Job {
        Ticket ticket;
        GenerationRequest request;
        PrefixKey text; // its tokens are the prompt, and then those that were chosen
        Conditions conditions;
        size_t prompt_length;
        size_t max_length;
        size_t scored_length;      // of the prompt, for `on_prompt_token`
        size_t constrained_length; // of the text, which the constraint has accepted
        Outcome outcome;
        std::optional<Sampler> sampler; // made when the job first starts
        bool is_running = false;

        // These hold only while the job waits.
        std::optional<size_t> uncached_length; // at the last look
        Prefix awaited;                        // which a running job is about to compute

        // These hold only while the job runs.
        uint32_t sequence = 0;
        std::set<size_t> checkpoints; // the lengths at which the sequence is to be saved
        uint32_t last_row = 0;        // in the newest step that has a row of it
        std::vector<int32_t> draft;   // for the step that is being scheduled
        bp_sampling sampling{};       // of its next token, once that is prepared

        size_t length() const { return text.tokens.size(); }
        bool is_scoring() const { return scored_length < prompt_length; }
        size_t bias_count() const { return request.sampling.biases.list().size(); }
    };

    // One prediction of a step in flight.
    struct Row {
        enum class Kind { prompt, answer, after_draft };

        Job *job; // null once the job no longer awaits it
        Kind kind;
        size_t position;                // of the token that is predicted
        std::optional<int32_t> drafted; // the token that the step has in that place
    };

    struct Step {
        std::vector<Row> rows;
        size_t answer_tokens = 0;
        size_t prompt_tokens = 0;
        std::chrono::steady_clock::time_point begun;
        bool is_sampled = false;
    };

    // What the running jobs have yet to take, which decides whether another may start.
    struct Backlog {
        size_t tokens = 0;
        size_t longest_prompt = 0;
        size_t short_tokens = 0; // without the prompts that are about as long as the longest
        size_t biases = 0;
        std::vector<size_t> pages; // by group
    };

    // These are in scheduler_admission.cpp.
    void admit();
    Backlog measure_backlog() const;
    bool may_overtake(Job &job, const Backlog &backlog);
    PrefixMatch find_prefix(Job &job);
    bool start(Job &job, const PrefixMatch &match, Backlog &backlog);
    Growth near_growth(const Job &job) const;
    std::set<size_t> choose_checkpoints(const Job &job, const PrefixMatch &match) const;

    // These are in scheduler_sampling.cpp.
    void sample();
    void prepare_sampling(Job &job) const;
    bool samples_drafts_on_device(const Job &job) const;

    bool can_queue_step();
    std::vector<Growth> schedule();
    std::vector<Growth> share_batch();
    void share_among_prompts(std::span<std::pair<const Job *, Growth *>> prompts,
                             size_t answer_tokens) const;
    size_t end_beside_tiles(const Job &job, size_t start, size_t end, size_t room) const;
    bool lacks_tiles(const Job &job, size_t count) const;
    bool encode_tiles(Job &job, size_t count);
    bool run(std::span<const Growth> growths);
    Feed write_feed(Job &job, size_t count, std::vector<int32_t> &tokens, Step &step);
    Logits logits_for(const Job &job, size_t count) const;
    void deliver();
    void deliver_row(const Row &row, const Prediction &prediction);
    bool add_token(Job &job, const Row &row, const Prediction &prediction);

    bool may_draft() const;
    std::vector<Draft> plan_drafts();
    void write_drafts();

    void requeue(Job &job);
    void suspend(Job &job);
    void fail(Job &job, std::exception_ptr error);
    void shed_load();
    void forget_rows(const Job &job);
    void end(Job &job);

    size_t pending_count(const Job &job) const;
    size_t room_ahead(const Job &job) const;
    void count_held_tokens();

    Engine &engine_;
    Sequences &sequences_;
    std::function<bool(int32_t)> ends_turn_;
    StepClock clock_;
    std::unique_ptr<Drafter> drafter_;
    PrefixCache prefixes_;
    bool needs_checkpoints_;
    std::list<Job> running_; // in the order of their start
    std::list<Job> waiting_;
    std::unordered_map<Ticket, std::list<Job>::iterator> jobs_; // of both lists
    std::deque<Step> in_flight_;                                // the oldest first
    uint32_t subgraph_ = 0;                                     // of the last step scheduled
    std::chrono::steady_clock::time_point last_delivery_;
    StepBudget budget_;
    WorkerPool mask_workers_;
    Ticket next_ticket_ = 0;
    Load totals_;
};

} // namespace backplane
