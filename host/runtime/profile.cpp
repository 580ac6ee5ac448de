#include "profile.hpp"

#include <algorithm>

namespace backplane {

Cost &Cost::operator+=(const Cost &other) {
    calls += other.calls;
    seconds += other.seconds;
    bytes += other.bytes;
    operations += other.operations;
    return *this;
}

double Profile::now() {
    const auto time = std::chrono::steady_clock::now();
    origin_ = origin_.value_or(time);
    return std::chrono::duration<double>(time - *origin_).count();
}

void Profile::note_step(const bp_step &step) {
    current_ = step.token_count > step.sequence_count ? &prompt_ : &generation_;
    ++current_->steps;
    current_->tokens += step.token_count;
}

void Profile::note_submit(const Part &part) {
    queues_[part.device].submissions.push_back({&part, current_, now()});
}

void Profile::note_wait(const Part &part, std::vector<bp_span> spans) {
    auto &[submissions, busy_until] = queues_.at(part.device);
    Submission &finished = *std::ranges::find_if(submissions, [&](const Submission &submission) {
        return submission.part == &part && !submission.waited;
    });
    finished.waited = now();
    finished.spans = std::move(spans);
    for (; !submissions.empty() && submissions.front().waited; submissions.pop_front()) {
        count(submissions.front(), busy_until);
    }
}

// A device has its own clock. It is taken to begin a step as soon as it has one and is free.
void Profile::count(Submission &submission, double &busy_until) {
    const double begun = std::max(submission.submitted, busy_until);
    if (submission.spans.empty()) {
        submission.spans.push_back(
            {.name = "all its nodes", .duration = std::max(0.0, *submission.waited - begun)});
    }
    StageProfile &stage = *submission.stage;
    for (const bp_span &span : submission.spans) {
        const PhaseKind kind{submission.part->device, span.name, span.kind == BP_SPAN_TRANSFER};
        const Cost cost{1, span.duration, span.bytes, span.operations};
        auto &[kept_kind, sum] = *stage.phases.try_emplace(kind).first;
        sum += cost;
        if (keeps_trace_) {
            trace_.push_back({&kept_kind, begun + span.start, cost});
        }
        busy_until = begun + span.start + span.duration;
    }
    if (busy_until > counted_until_) {
        stage.seconds += busy_until - counted_until_;
        counted_until_ = busy_until;
    }
}

bool Profile::has_used(uint32_t device) const {
    const auto is_its = [&](const auto &phase) { return phase.first.device == device; };
    return std::ranges::any_of(prompt_.phases, is_its) ||
           std::ranges::any_of(generation_.phases, is_its);
}

} // namespace backplane
