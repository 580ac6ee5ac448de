// A graph as a list of recorders. A step is recorded anew, which costs little while the one before
// it runs, and in decode is one submission, with a second for BP_OP_SAMPLE.
#pragma once

#include <deque>

#include "backplane/extensions.hpp"
#include "dispatches.hpp"
#include "sampler.hpp"
#include "streamer.hpp"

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
    void sample(std::span<const bp_sampling> rows);
    void wait();

    void start_profile();
    bp_array spans() const { return span_log_.last_waited(); }

private:
    struct Pending {
        std::unique_ptr<Flight> flight;
        std::vector<std::span<float>> destinations;
        std::vector<bp_span> *spans = nullptr; // only while profiling
        bp_span sampling_span{};

        void end_span(const bp_span &span) const;
    };

    size_t input_bytes(const bp_step &step, size_t port) const;
    void send(const bp_step &step, const StepData &data, Flight &flight) const;

    // Downloads either the output that is sampled, or all the others.
    void fetch(const Pending &pending, bool is_sampled) const;

    Session &session_;
    Plan plan_;
    std::vector<uint32_t> inputs_;
    std::vector<uint32_t> outputs_;
    uint32_t page_table_count_;
    Frequencies frequencies_;
    std::vector<Recorder> recorders_; // by phase, like `meters_`
    std::vector<plugin::PhaseMeter> meters_;
    std::optional<Streamer> streamer_; // always there, once the graph is known to be supported
    Buffer choices_;
    std::optional<bp_node> sampling_node_; // it is the last phase, and has no recorder
    std::optional<Sampler> sampler_;
    std::deque<Pending> pending_; // the oldest first

    bool is_profiled_ = false;
    plugin::SpanLog span_log_;
};

} // namespace backplane::vulkan
