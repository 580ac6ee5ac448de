// Whether a process with privileges may run the code in a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace backplane {

// Whether this process has rights that its user lacks, as with setuid.
bool has_borrowed_rights();

// For a process that has those, or is root: how another user could change what an absolute path
// leads to, such as "/opt/x can be written by everyone". Whoever can change our own code in the
// same way gains nothing, and does not count.
std::optional<std::string> exposure_to_other_users(const std::filesystem::path &path);

} // namespace backplane
