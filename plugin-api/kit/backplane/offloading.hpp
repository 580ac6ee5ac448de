// For plugins written in C++: all that streaming and backplane/offload.h need but the copies and
// the waits. No part of the ABI.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "backplane/extensions.hpp"
#include "backplane/offload.h"

namespace backplane::plugin {

// The layout of a loan that has a matrix as the strips of strips.hpp, expert after expert.
constexpr const char *kStripLayout = "backplane.strips/1";

inline bool is_streamed(const bp_weight_info &info) {
    return (info.hints & BP_WEIGHT_STREAM) != 0;
}

// Gives each streamed matrix of a program a fixed place in one ring of the device's memory, and
// says how early its upload can start. The ring holds two of the largest phases, so the bus is busy
// while the device computes.
class StreamPlan {
public:
    struct Upload {
        uint32_t weight;
        uint64_t offset; // in the ring
        uint64_t bytes;
        size_t phase; // that reads it
        size_t start; // its place is free once the phases before this one have ended
    };

    // `matrix_bytes` takes a bp_weight_info.
    template <class MatrixBytes>
    StreamPlan(const bp_graph &graph, const std::vector<Phase> &phases, MatrixBytes matrix_bytes) {
        uint64_t room = 0;
        for (size_t phase = 0; phase < phases.size(); ++phase) {
            uint64_t phase_bytes = 0;
            for (const uint32_t weight : matrices_of(phases[phase])) {
                if (const bp_weight_info &info = *bp_graph_weight(&graph, weight);
                    is_streamed(info)) {
                    const uint64_t bytes = round_up<uint64_t>(matrix_bytes(info), kAlignment);
                    uploads_.push_back({.weight = weight, .bytes = bytes, .phase = phase});
                    phase_bytes += bytes;
                }
            }
            room = std::max(room, 2 * phase_bytes);
        }
        place_uploads(room);
    }

    // Returns 0 if nothing streams.
    uint64_t ring_bytes() const { return ring_bytes_; }

    std::span<const Upload> read_by(size_t phase) const {
        return std::ranges::equal_range(uploads_, phase, {}, &Upload::phase);
    }

    // Call this in each step, once all earlier phases are queued and before `phase` is. The copier
    // has a queue of its own, beside that of the phases, and these methods:
    //
    //     follow_phases()   later uploads wait for all phases that are queued so far
    //     upload(Upload)    queues that upload
    //     mark(phase)       all uploads of that phase are queued
    //     await(phase)      later phases wait for that mark
    template <class Copier>
    void prepare(size_t phase, Copier &&copier) const {
        const auto starting = std::ranges::equal_range(uploads_, phase, {}, &Upload::start);
        if (!starting.empty()) {
            copier.follow_phases();
        }
        for (const Upload &upload : starting) {
            copier.upload(upload);
            if (&upload == &read_by(upload.phase).back()) {
                copier.mark(upload.phase);
            }
        }
        if (!read_by(phase).empty()) {
            copier.await(phase);
        }
    }

private:
    static constexpr uint64_t kAlignment = 4096;

    static std::vector<uint32_t> matrices_of(const Phase &phase) {
        std::vector<uint32_t> matrices;
        if (const auto *linear = std::get_if<FusedLinear>(&phase.work)) {
            for (const Projection &projection : linear->projections) {
                matrices.push_back(projection.matmul.weights[0]);
                if (projection.gate) {
                    matrices.push_back(projection.gate->weights[0]);
                }
            }
        } else if (const auto *node = std::get_if<bp_node>(&phase.work);
                   node && (node->op == BP_OP_MATMUL || uses_experts(*node))) {
            matrices.push_back(node->weights[0]);
        }
        return matrices;
    }

    // A wrap wastes less than one matrix, so the matrices of a phase never overlap each other.
    void place_uploads(uint64_t room) {
        uint64_t end = 0;
        size_t start = 0;
        for (size_t i = 0; i < uploads_.size(); ++i) {
            Upload &upload = uploads_[i];
            upload.offset = end + upload.bytes <= room ? end : 0;
            end = upload.offset + upload.bytes;
            ring_bytes_ = std::max(ring_bytes_, end);
            for (size_t before = i; before > 0 && uploads_[before - 1].phase >= start; --before) {
                const Upload &earlier = uploads_[before - 1];
                if (earlier.offset < end && upload.offset < earlier.offset + earlier.bytes) {
                    start = earlier.phase + 1;
                }
            }
            upload.start = start;
        }
    }

    std::vector<Upload> uploads_; // by phase, and so by start
    uint64_t ring_bytes_ = 0;
};

// Adds up the rings of a session's programs, in the order in which they are compiled. Each shares
// the newest ring if that is large enough.
struct RingEstimate {
    uint64_t newest = 0;
    uint64_t bytes = 0;

    void add(const StreamPlan &plan) {
        if (plan.ring_bytes() > newest) {
            newest = plan.ring_bytes();
            bytes += newest;
        }
    }
};

// Returns the description of a weight with so many slots for these experts or their biases.
inline bp_weight_info slots_info(bp_weight_info experts, uint32_t count) {
    (experts.depth > 1 ? experts.depth : experts.rows) = count;
    experts.hints &= ~uint32_t{BP_WEIGHT_STREAM};
    return experts;
}

// A bp_plugin.extension like find_gpu_extension, with backplane/offload.h too. The classes need:
//
//     Weight::borrow(const bp_loan &), which returns a bool and does not throw
//     Weight(Weight &experts, uint32_t count), Weight::fill(slot, expert)
//     Session::await_fills(), Session::mark_fills()
template <class Session, class Weight, class Program, MemoryQuery *query>
const void *find_offload_extension(const char *name) {
    static constexpr bp_offload kOffload{
        .struct_size = sizeof(bp_offload),
        .borrow =
            [](bp_weight *weight, const bp_loan *loan) {
                return reinterpret_cast<Weight *>(weight)->borrow(*loan);
            },
        .create_slots =
            [](bp_weight *experts, uint32_t count, bp_weight **slots, bp_error *error) {
                return guarded(error, [&] {
                    *slots = reinterpret_cast<bp_weight *>(
                        new Weight(*reinterpret_cast<Weight *>(experts), count));
                });
            },
        .fill_slots =
            [](bp_session *handle, const bp_array *fills, bp_error *error) {
                return guarded(error, [&] {
                    Session &session = *reinterpret_cast<Session *>(handle);
                    session.await_fills();
                    for (uint32_t i = 0; i < fills->count; ++i) {
                        const auto &fill = *static_cast<const bp_slot_fill *>(bp_element(fills, i));
                        reinterpret_cast<Weight *>(fill.slots)->fill(fill.slot, fill.expert);
                    }
                    if (fills->count != 0) {
                        session.mark_fills();
                    }
                });
            }};
    return name == std::string_view(BP_EXTENSION_OFFLOAD)
               ? &kOffload
               : find_gpu_extension<Program, query>(name);
}

} // namespace backplane::plugin
