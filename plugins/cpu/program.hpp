// A graph as a list of phases, and the memory that their values live in.
#pragma once

#include "backplane/extensions.hpp"
#include "backplane/scratch.hpp"
#include "phase.hpp"
#include "sampler.hpp"

namespace backplane::cpu {

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node);

bp_status estimate(const bp_device *device, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error);

class Program {
public:
    Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
            const std::vector<Cache *> &caches);

    // The caller is one of the workers, so the work of a call is done when it returns.
    void submit(const bp_step &step);
    void sample(std::span<const bp_sampling> rows);
    void wait();

    void start_profile() { span_log_.emplace(); }
    bp_array spans() const { return span_log_->last_waited(); }

private:
    struct Slot {
        uint32_t index;
        bp_value shape;
        size_t offset;
    };

    void plan_reads();
    void run_phases(size_t begin, size_t end, const Frame &frame, Worker &worker);
    void bind_values(const bp_step &step);
    void resolve_tokens(const bp_step &step);
    void run_timed(const Frame &frame);
    void deliver();

    Session &session_;
    std::vector<std::unique_ptr<Phase>> phases_;
    std::vector<ReadAhead> reads_; // for each worker
    std::vector<Slot> slots_;      // the values that exist after fusion
    std::vector<uint32_t> inputs_;
    std::vector<uint32_t> outputs_;
    uint32_t chosen_;           // the value that BP_PREVIOUS_CHOICE refers to
    uint32_t logits_ = BP_NONE; // the value that is sampled
    std::optional<Sampler> sampler_;

    std::vector<Matrix> values_;
    std::vector<std::span<float>> destinations_; // by output
    std::vector<int32_t> tokens_;
    std::vector<int32_t> choices_; // of the previous step

    std::vector<plugin::MeteredPhase> metered_;
    std::optional<plugin::SpanLog> span_log_; // only while profiling
    bp_span *last_span_ = nullptr;            // of the step that was last submitted
};

} // namespace backplane::cpu
