// A graph as a list of recorders. A step is recorded anew, which costs little while the one before
// it runs, and in decode is one submission.
#pragma once

#include <deque>

#include "backplane/extensions.hpp"
#include "dispatches.hpp"

namespace backplane::vulkan {

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node);

bp_status estimate(const bp_device *device, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error);

class Program {
public:
    Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
            const std::vector<Cache *> &caches);
    ~Program() { session_.gpu().drain(); }
    Program(const Program &) = delete;
    Program &operator=(const Program &) = delete;

    void submit(const bp_step &step);
    void wait();

    void start_profile();
    bp_array spans() const { return span_log_.last_waited(); }

private:
    struct Pending {
        std::unique_ptr<Flight> flight;
        std::vector<std::span<float>> destinations;
    };

    size_t input_bytes(const bp_step &step, size_t port) const;
    void send(const bp_step &step, const StepData &data, Flight &flight) const;
    void fetch(const Pending &pending) const;

    Session &session_;
    Plan plan_;
    std::vector<uint32_t> inputs_;
    std::vector<uint32_t> outputs_;
    uint32_t page_table_count_;
    Frequencies frequencies_;
    std::vector<Recorder> recorders_; // by phase, like `meters_`
    std::vector<plugin::PhaseMeter> meters_;
    Buffer choices_;
    std::deque<Pending> pending_; // the oldest first

    bool is_profiled_ = false;
    plugin::SpanLog span_log_;
};

} // namespace backplane::vulkan
