// Finds what is wrong with a plugin's file before any of its code runs, and with the structs that
// it hands over before any of them is trusted.
#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>

#include "backplane/plugin.h"
#include "verdict.hpp"

namespace backplane {

// Returns why the file must not be handed to the dynamic loader, if there is a reason.
std::optional<Verdict> objection_to(const std::filesystem::path &file);

Verdict verdict_without_entry();

// An older plugin's struct is shorter than ours, and a newer one's longer.
template <typename Struct>
Struct at_our_size(const Struct &theirs) {
    Struct ours{};
    std::memcpy(&ours, &theirs, std::min<size_t>(theirs.struct_size, sizeof ours));
    return ours;
}

// Returns why the host cannot use an entry point's table, if there is a reason. It calls none of
// the table's functions.
std::optional<Verdict> defect_of(const bp_plugin *offered);

} // namespace backplane
