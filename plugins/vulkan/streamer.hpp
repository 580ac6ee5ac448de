// Brings a program's streamed matrices into the session's ring, ahead of the phases that read them.
#pragma once

#include <map>

#include "backplane/offloading.hpp"
#include "weight.hpp"

namespace backplane::vulkan {

class Streamer {
public:
    Streamer(Session &session, const bp_graph &graph, const std::vector<plugin::Phase> &phases,
             std::vector<Weight *> weights)
        : session_(session), plan_(graph, phases, Weight::matrix_bytes),
          weights_(std::move(weights)), ring_(session.ring(plan_.ring_bytes())) {}

    // Call this before a phase's recorder is made, so that it finds its matrices in the ring.
    void place(size_t phase) const {
        for (const plugin::StreamPlan::Upload &planned : plan_.read_by(phase)) {
            weights_[planned.weight]->place_at(ring_->address(planned.offset));
        }
    }

    // Call this in each step, before the phase is recorded.
    void prepare(size_t phase, Flight &flight) {
        flight_ = &flight;
        plan_.prepare(phase, *this);
    }

private:
    friend class plugin::StreamPlan;

    void follow_phases() const { session_.uploads().follow(*flight_); }
    void mark(size_t phase) { marks_[phase] = session_.uploads().mark(); }
    void await(size_t phase) const { flight_->await(marks_.at(phase)); }

    void upload(const plugin::StreamPlan::Upload &planned) const {
        weights_[planned.weight]->stream_to(*ring_, planned.offset);
    }

    Session &session_;
    plugin::StreamPlan plan_;
    std::vector<Weight *> weights_;
    std::shared_ptr<const Buffer> ring_;
    Flight *flight_ = nullptr;         // of the step that is being recorded
    std::map<size_t, Timeline> marks_; // by phase
};

} // namespace backplane::vulkan
