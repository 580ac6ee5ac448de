// Keeps a model that has been loaded from being paged out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace backplane {

// Locks `in_place`, the weights that are used where the file is mapped, and reads them in. Plugins
// keep their copies of the others to themselves, so it locks all that the process has allocated
// too. Linux makes no more of that resident, and Windows all of it.
//
// Returns nothing if it did. Otherwise nothing is locked, and it returns the size, the limit and
// the fix.
std::optional<std::string>
lock_in_memory(const std::vector<std::span<const std::byte>> &in_place,
               const std::function<void(uint64_t done, uint64_t total)> &progress);

} // namespace backplane
