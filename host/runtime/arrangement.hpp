// Turns a layout into a placement: a device for each node, the routes, and the cache of experts.
#pragma once

#include "layout.hpp"
#include "placement.hpp"

namespace backplane {

class Arranger {
public:
    // `shares` has each GPU's share of the layers. One whose share is 0 gets none, and the first
    // of the others is the one that streams.
    Arranger(const PlacementTask &task, std::vector<double> shares);

    // Returns that first GPU, or the CPU if there is none.
    uint32_t first_gpu() const { return first_gpu_; }

    // Returns the most tokens of a step.
    uint32_t batch(const Layout &layout) const;

    Placement arrange(const Layout &layout) const;

    // A device may decline a node for the size of its cache alone, as where a buffer has a limit.
    // This says whether every node keeps the device that it has with the least cache that we give.
    bool keeps_devices(const Layout &layout) const;

private:
    struct LayerDevices {
        uint32_t device;
        uint32_t experts;
        bool is_ruled = false; // whether a rule of the options has placed its experts
    };

    std::vector<LayerDevices> layer_devices(const Layout &layout) const;
    std::vector<uint32_t> wished_devices(const Layout &layout,
                                         std::span<const LayerDevices> layers) const;
    void count_layers(Placement &placement, std::span<const LayerDevices> layers,
                      std::span<const uint32_t> wished,
                      std::span<const uint32_t> node_devices) const;
    std::vector<Part> cut(const Graph &graph, std::span<const uint32_t> node_devices) const;
    void add_streaming(Placement &placement, std::vector<uint32_t> node_devices) const;
    void add_expert_slots(Placement &placement, std::span<const LayerDevices> layers,
                          uint32_t slot_count) const;

    PlacementTask task_;
    uint32_t cpu_;
    std::vector<double> shares_; // each with those before it
    uint32_t first_gpu_;
    std::vector<uint32_t> ruled_devices_; // by weight
    std::vector<bool> is_table_;          // by weight
    std::vector<bool> of_experts_;        // by node
};

} // namespace backplane
