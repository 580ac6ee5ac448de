// Windows has no setuid, and an elevated process loads its plugins like any other.
#include "file_trust.hpp"

namespace backplane {

bool has_borrowed_rights() {
    return false;
}

std::optional<std::string> exposure_to_other_users(const std::filesystem::path & /*path*/) {
    return std::nullopt;
}

} // namespace backplane
