#include "step_timer.hpp"

namespace backplane::cuda {

void StepTimer::begin_step() {
    current_ = &log_.submit();
    record_event();
}

void StepTimer::end_span(const bp_span &span) {
    current_->push_back(span);
    record_event();
}

void StepTimer::record_event() {
    if (spare_.empty()) {
        spare_.push_back(make_event(session_.context(), CU_EVENT_DEFAULT));
    }
    recorded_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    check(session_.driver().cuEventRecord(recorded_.back().get(), session_.stream()),
          "time a step");
}

void StepTimer::collect() {
    const auto retire_oldest = [&] {
        spare_.push_back(std::move(recorded_.front()));
        recorded_.pop_front();
    };
    double start = 0;
    for (bp_span &span : log_.wait()) {
        float milliseconds = 0;
        check(session_.driver().elapsed_milliseconds(&milliseconds, recorded_[0].get(),
                                                     recorded_[1].get()),
              "time a step");
        retire_oldest();
        span.start = start;
        span.duration = milliseconds / 1000.0;
        start += span.duration;
    }
    retire_oldest();
}

} // namespace backplane::cuda
