// The sessions, weights and caches that each device holds for one placed model.
#pragma once

#include <optional>

#include "file_watch.hpp"
#include "placement.hpp"

namespace backplane {

class Residences {
public:
    Residences(const Placement &placement, std::span<const WeightSource> sources,
               std::span<const Device> devices, uint32_t threads, FileWatch &files);
    ~Residences();
    Residences(const Residences &) = delete;
    Residences &operator=(const Residences &) = delete;

    // Loads what the part's device lacks, and keeps none of that if it fails. A streamed weight
    // borrows the CPU's copy, so the CPU's parts come first.
    Program compile(const Part &part);

    // Makes the weight `slots` for `count` of the weight `experts`, and returns its handle.
    bp_weight *make_slots(uint32_t device, uint32_t experts, uint32_t slots, uint32_t count);

    // Call this once no program is left, before the placement gets another graph. It frees the
    // streamed weights, and those that a device does not need for these resident parts. All caches
    // stay.
    void prepare_for(const Graph &graph, std::span<const Part> parts);

    const Session &session(uint32_t device) { return *open(device).session; }
    void copy_page(uint32_t group, uint32_t from, uint32_t to);
    bool cpu_has_caches() const;

    // With --verbose, tells how much of the streamed weights is borrowed.
    void log_loans() const;

private:
    // The lists run parallel to the graph's tables.
    struct Residence {
        std::shared_ptr<Session> session;
        std::vector<std::optional<Weight>> weights;
        std::vector<std::optional<Cache>> caches;
    };

    Residence &open(uint32_t device);
    void add_weight(uint32_t device, uint32_t weight, const bp_weight_info &info);
    void require_unplaced(uint32_t cache, const Device &device) const;

    const Graph &graph_;
    std::shared_ptr<SharedSessions> shared_sessions_;
    std::vector<WeightSource> sources_;
    std::span<const Device> devices_;
    uint32_t threads_;
    FileWatch &files_;
    std::vector<Residence> homes_; // by device
    uint64_t streamed_bytes_ = 0;
    uint64_t borrowed_bytes_ = 0;
};

} // namespace backplane
