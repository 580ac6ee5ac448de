// Adds up what a placement takes of each device's memory, and compares that with what is free.
#pragma once

#include "layout.hpp"
#include "placement.hpp"

namespace backplane {

class MemoryBudget {
public:
    // Asks each device for its free memory, and holds the GPUs to the options' limit.
    explicit MemoryBudget(const PlacementTask &task);

    uint64_t free_bytes(uint32_t device) const { return free_[device].now; }
    uint64_t usable_bytes(const Layout &layout, uint32_t device) const;

    // Returns the estimates of the devices before `end`. The CPU's includes what the others need of
    // the host's memory, which for an integrated GPU is all that it allocates.
    std::vector<uint64_t> needed_bytes(const Placement &placement, uint32_t end) const;

    // Says which of the devices from `first` to `end` lacks memory, if any does.
    std::optional<std::string> shortage(const Layout &layout, const Placement &placement,
                                        uint32_t first, uint32_t end) const;

private:
    bool is_capped(uint32_t device) const;
    std::string memory_users(uint32_t device) const;

    PlacementTask task_;
    std::vector<FreeMemory> free_; // by device
};

} // namespace backplane
