// Runs the programs in <libexecdir>/backplane, which keep their libraries out of the host.
#pragma once

#include <string>
#include <vector>

namespace backplane {

struct HelperResult {
    int status = 0;
    std::string output;
};

// Waits for the helper, which shares our standard error. Throws if it is missing or is killed.
HelperResult run_helper(const std::string &name, std::vector<std::string> arguments);

} // namespace backplane
