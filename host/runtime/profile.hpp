// Records where the time of a run went: the spans that devices report, on one clock, and their
// sums.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backplane/profile.h"
#include "executor.hpp"
#include "partition.hpp"

namespace backplane {

struct PhaseKind {
    uint32_t device = 0; // its place in the engine's list
    std::string name;
    bool is_transfer = false;

    auto operator<=>(const PhaseKind &) const = default;
};

struct Cost {
    uint64_t calls = 0;
    double seconds = 0;
    uint64_t bytes = 0;
    uint64_t operations = 0;

    Cost &operator+=(const Cost &other);
};

// Prompts and generation meet different limits, so each has its own sums.
struct StageProfile {
    uint64_t steps = 0;
    uint64_t tokens = 0;
    double seconds = 0; // with the host's work between steps
    std::map<PhaseKind, Cost> phases;
    ExpertCounts experts;
};

struct TraceEvent {
    const PhaseKind *kind;
    double start; // in seconds since the first step
    Cost cost;
};

class Profile {
public:
    explicit Profile(bool keeps_trace) : keeps_trace_(keeps_trace) {}
    Profile(const Profile &) = delete;
    Profile &operator=(const Profile &) = delete;

    // Once for each step, and then just before each part of the model is given it.
    void note_step(const bp_step &step);
    void note_submit(const Part &part);

    // Adds what the cache of experts has counted in the current step.
    void note_experts(const ExpertCounts &counts) { current_->experts += counts; }

    // Call this once the part has finished its oldest step. Without spans, its time is one phase.
    void note_wait(const Part &part, std::vector<bp_span> spans);

    // Steps in which a sequence has several tokens, and the others.
    const StageProfile &prompt() const { return prompt_; }
    const StageProfile &generation() const { return generation_; }

    bool has_used(uint32_t device) const;

    const std::vector<TraceEvent> &trace() const { return trace_; }

private:
    struct Submission {
        const Part *part;
        StageProfile *stage;
        double submitted;
        std::optional<double> waited;
        std::vector<bp_span> spans;
    };

    // A device works in the order of the submits, which need not be that of the waits.
    struct Queue {
        std::deque<Submission> submissions;
        double busy_until = 0;
    };

    double now();
    void count(Submission &submission, double &busy_until);

    bool keeps_trace_;
    std::optional<std::chrono::steady_clock::time_point> origin_;
    std::map<uint32_t, Queue> queues_; // by device
    double counted_until_ = 0;
    StageProfile prompt_;
    StageProfile generation_;
    StageProfile *current_ = nullptr;
    std::vector<TraceEvent> trace_;
};

} // namespace backplane
