// Decides whether a process with privileges may run the code in a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace backplane {

// Returns whether this process has rights that its user lacks, as with setuid.
bool has_borrowed_rights();

// If this process has such rights or is root, returns how another user could change what an
// absolute path leads to, such as "/opt/x can be written by everyone". Whoever can change our own
// code in the same way gains nothing, and does not count.
std::optional<std::string> exposure_to_other_users(const std::filesystem::path &path);

} // namespace backplane
