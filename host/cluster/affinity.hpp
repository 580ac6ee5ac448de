// The cores that a rank runs on. The CPU plugins take their threads from them.
#pragma once

#include <string>
#include <vector>

namespace backplane::cluster {

// Each core is named by its hardware threads that the rank may use: "3,19".
std::vector<std::string> claimable_cores();

// For the calling thread, and those that it starts.
void keep_to_cores(const std::vector<std::string> &cores);

} // namespace backplane::cluster
