// What can be told of a plugin's file before any of its code runs.
#pragma once

#include <filesystem>
#include <optional>

#include "verdict.hpp"

namespace backplane {

// Why the file must not be handed to the dynamic loader, if there is a reason.
std::optional<Verdict> objection_to(const std::filesystem::path &file);

Verdict verdict_without_entry();

} // namespace backplane
