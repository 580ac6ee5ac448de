// Carries the events of a generation from the scheduler's thread, through its protocol's writer, to
// its client.
#pragma once

#include <set>

#include "client.hpp"

namespace backplane::server {

// The scheduler's thread only notes each event, and wakes the writers' threads once for a step.
class Completions {
public:
    // The metrics must outlive it, and the models' queues must be stopped before it is destroyed.
    Completions(Metrics &metrics, size_t threads);

    // Queues the generation, and answers the client as its events come. If it throws, nothing was
    // queued or sent.
    void start(ModelPool::Lease model, Generation generation, std::shared_ptr<Client> client);

    // The scheduler's thread calls this after the events of each step.
    void write_events() { writers_.wake(); }

    // Ends every response with this error, without waiting for the step in progress.
    void fail_all(const std::exception_ptr &error);

private:
    class Completion;

    Metrics &metrics_;
    std::mutex mutex_; // guards the set
    std::set<std::shared_ptr<Completion>> under_way_;
    WorkerPool writers_;
};

} // namespace backplane::server
