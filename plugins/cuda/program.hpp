// A graph as a list of launches. A step is one copy up, the launches, and the copies back; in
// decode the launches are captured once, and replayed as one CUDA graph. Sampling follows apart.
#pragma once

#include <deque>

#include "backplane/survey.hpp"
#include "carrier.hpp"
#include "sampler.hpp"
#include "step_timer.hpp"
#include "streamer.hpp"

namespace backplane::cuda {

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node);

bp_status estimate(const bp_device *device, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error);

class Program {
public:
    Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
            const std::vector<Cache *> &caches);
    ~Program() { session_.drain(); }
    Program(const Program &) = delete;
    Program &operator=(const Program &) = delete;

    void submit(const bp_step &step);
    void sample(std::span<const bp_sampling> rows);
    void wait();

    void start_profile() { timer_.emplace(session_); }
    bp_array spans() const { return timer_->spans(); }

private:
    void queue_timed(const bp_step &step, Flight &flight);
    void end_step(const Flight &flight) const;
    Frame send_step(const bp_step &step, Flight &flight, Carrier &carrier);

    // Both return the bytes that they copy.
    size_t send_inputs(const bp_step &step, Flight &flight, Carrier &carrier);
    size_t fetch_outputs(const bp_step &step, Flight &flight);

    // Queues the copy of the sampler's output, or of all the others.
    void copy_outputs(const Flight &flight, bool sampled) const;

    void launch_all(const Frame &frame) const;
    void replay(const Frame &frame);
    Owned<CUgraphExec> capture(const Frame &frame) const;

    Session &session_;
    Plan plan_;
    std::vector<uint32_t> inputs_;
    std::vector<uint32_t> outputs_;
    uint32_t page_table_count_;
    std::vector<Launch> launches_;
    std::optional<Kernel> carry_;      // unless weights stream
    std::optional<Streamer> streamer_; // only if weights stream, which a replay cannot do

    std::optional<Sampler> sampler_;
    std::optional<Frame> frame_;                    // of the newest step
    std::optional<plugin::NeededRows> ranked_rows_; // of the last top-k

    DeviceMemory step_arrays_;
    DeviceMemory choices_;
    DeviceMemory counters_;
    DeviceMemory stamped_;       // see Updates
    uint32_t stamp_ = 1;         // of the next step
    std::deque<Flight> flights_; // the oldest first

    // By the counts in a Frame. They hold addresses in the session's scratch.
    std::map<std::array<uint32_t, 5>, Owned<CUgraphExec>> captures_;
    CUdeviceptr captured_scratch_ = 0;

    std::vector<plugin::MeteredPhase> metered_;
    bp_span sample_span_{};
    std::optional<StepTimer> timer_; // only while profiling
};

} // namespace backplane::cuda
