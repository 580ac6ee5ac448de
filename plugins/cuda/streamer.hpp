// Brings a program's streamed matrices into the session's ring, ahead of the phases that read them.
#pragma once

#include <map>

#include "backplane/offloading.hpp"
#include "weight.hpp"

namespace backplane::cuda {

// Its methods are called inside a Scope.
class Streamer {
public:
    Streamer(Session &session, const bp_graph &graph, const std::vector<plugin::Phase> &phases,
             std::vector<Weight *> weights)
        : lanes_(session.lanes()), plan_(graph, phases, Weight::matrix_bytes),
          weights_(std::move(weights)), ring_(session.ring(plan_.ring_bytes())) {}

    bool streams() const { return plan_.ring_bytes() != 0; }

    // Call this before a phase's launches are made, so that they find its matrices in the ring.
    void place(size_t phase) const {
        for (const plugin::StreamPlan::Upload &planned : plan_.read_by(phase)) {
            weights_[planned.weight]->place_at(ring_->address(planned.offset));
        }
    }

    // Call this in each step, before the phase is launched.
    void prepare(size_t phase) { plan_.prepare(phase, *this); }

private:
    friend class plugin::StreamPlan;

    void follow_phases() const { lanes_.follow_main(); }
    void mark(size_t phase) { lanes_.set(marks_[phase]); }
    void await(size_t phase) const { lanes_.await(marks_.at(phase)); }

    void upload(const plugin::StreamPlan::Upload &planned) const {
        weights_[planned.weight]->stream_to(ring_->address(planned.offset));
    }

    Lanes &lanes_;
    plugin::StreamPlan plan_;
    std::vector<Weight *> weights_;
    std::shared_ptr<const DeviceMemory> ring_;
    std::map<size_t, Lanes::Mark> marks_; // by phase
};

} // namespace backplane::cuda
