// Tells how much of a device's memory a new model may take, and records what live models took.
#pragma once

#include "device.hpp"

namespace backplane {

struct FreeMemory {
    uint64_t now = 0;

    // This is less than `now` while live models have not yet touched all that they were given: the
    // pages of a cache on the CPU become resident only as they are filled.
    uint64_t unclaimed = 0;

    // This part of `now` is not taken from the host's memory, though the device shares that.
    uint64_t dedicated = 0;

    // The driver holds about this much for the process, besides what its models take.
    uint64_t overhead = 0;
};

// Asks the plugin or, if it cannot tell, subtracts the live claims from what was free when it
// registered. A caller that has changed info.memory_free, as ranks do that share a machine, has set
// the device's budget itself and gets that back.
FreeMemory free_memory(const Device &device);

// Returns whether live models were together given more than the device has, and have now touched
// nearly all of it. A cache that went on to new pages could then get the process killed.
bool is_overdrawn(const Device &device);

// Counts some bytes of a device as taken, for as long as it lives.
class MemoryClaim {
public:
    MemoryClaim(const Device &device, uint64_t bytes);
    ~MemoryClaim();
    MemoryClaim(const MemoryClaim &) = delete;
    MemoryClaim &operator=(const MemoryClaim &) = delete;

private:
    std::shared_ptr<MemoryLedger> ledger_;
    uint64_t bytes_;
};

} // namespace backplane
