// A scheduler that a test drives on its own thread.
#pragma once

#include "scheduler.hpp"

namespace backplane::test {

struct TestScheduler : Scheduler {
    using Scheduler::Scheduler;

    // Its clock stands still, so that the machine's load cannot change the steps.
    explicit TestScheduler(Engine &engine, std::function<bool(int32_t)> ends_turn = {})
        : Scheduler(engine, std::move(ends_turn),
                    [] { return std::chrono::steady_clock::time_point(); }) {}

    void drain() {
        while (!is_idle()) {
            step();
        }
    }

    // Adds a request and steps until all have ended. Throws the request's error, if it has one.
    // `is_cancelled` is asked before each step.
    Outcome generate(GenerationRequest request, const std::function<bool()> &is_cancelled = {}) {
        Outcome result;
        request.on_end = [&result, own = std::move(request.on_end)](const Outcome &outcome) {
            result = outcome;
            if (own) {
                own(outcome);
            }
        };
        const Ticket ticket = add(std::move(request));
        while (!is_idle()) {
            if (is_cancelled && is_cancelled()) {
                cancel(ticket);
            }
            step();
        }
        if (result.error) {
            std::rethrow_exception(result.error);
        }
        return result;
    }
};

} // namespace backplane::test
