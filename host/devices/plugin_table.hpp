// The structs that a plugin hands over, read without trusting them.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>

#include "backplane/plugin.h"
#include "verdict.hpp"

namespace backplane {

// An older plugin's struct is shorter than ours, and a newer one's longer.
template <typename Struct>
Struct at_our_size(const Struct &theirs) {
    Struct ours{};
    std::memcpy(&ours, &theirs, std::min<size_t>(theirs.struct_size, sizeof ours));
    return ours;
}

// Why the host cannot use what an entry point returned, if there is a reason. Calls nothing of it.
std::optional<Verdict> defect_of(const bp_plugin *offered);

} // namespace backplane
