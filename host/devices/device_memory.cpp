#include "device_memory.hpp"

#include <algorithm>

#include "backplane/memory.h"

namespace backplane {

FreeMemory free_memory(const Device &device) {
    const uint64_t registered = device.info.memory_free;
    if (device.info.memory_total == 0 || registered != device.handle->memory_free) {
        return {.now = registered, .unclaimed = registered};
    }

    const auto *memory = device.extension<bp_memory_query>(BP_EXTENSION_MEMORY);
    bp_memory_status status{.struct_size = sizeof status};
    bp_error error{};
    const bool is_known = memory && memory->query(device.handle, &status, &error) == BP_OK;

    MemoryLedger &ledger = *device.ledger;
    const uint64_t claimed = ledger.claimed;
    if (is_known && claimed == 0) {
        ledger.free_when_idle = status.available;
    }
    const uint64_t idle = ledger.free_when_idle != 0 ? ledger.free_when_idle.load() : registered;
    const uint64_t unclaimed = idle - std::min(idle, claimed);
    if (!is_known) {
        return {.now = unclaimed, .unclaimed = unclaimed};
    }
    const uint64_t now = std::min(status.available, device.info.memory_total);
    return {.now = now,
            .unclaimed = std::min(now, unclaimed),
            .dedicated = std::min(now, status.dedicated),
            .overhead = status.overhead};
}

bool is_overdrawn(const Device &device) {
    const uint64_t idle = device.ledger->free_when_idle;
    // This much is kept for the pages and the scratch of the steps that are under way.
    const uint64_t reserve = std::min(idle / 20, uint64_t{512} << 20);
    return idle != 0 && device.ledger->claimed > idle && free_memory(device).now < reserve;
}

MemoryClaim::MemoryClaim(const Device &device, uint64_t bytes)
    : ledger_(device.ledger), bytes_(bytes) {
    ledger_->claimed += bytes_;
}

MemoryClaim::~MemoryClaim() {
    ledger_->claimed -= bytes_;
}

} // namespace backplane
