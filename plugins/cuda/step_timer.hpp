// Times the parts of a step on the card, with an event in the stream after each.
#pragma once

#include <deque>

#include "backplane/extensions.hpp"
#include "session.hpp"

namespace backplane::cuda {

// All but `spans` are called inside a Scope.
class StepTimer {
public:
    explicit StepTimer(const Session &session) : session_(session) {}

    void begin_step();

    // What was queued since the last call is this span.
    void end_span(const bp_span &span);

    // Reads the times of the oldest step, which has ended.
    void collect();

    bp_array spans() const { return log_.last_waited(); }

private:
    void record_event();

    const Session &session_;
    plugin::SpanLog log_;
    std::vector<bp_span> *current_ = nullptr;
    std::deque<Owned<CUevent>> recorded_; // oldest first
    std::vector<Owned<CUevent>> spare_;
};

} // namespace backplane::cuda
