// Builds against several toolkits can be installed side by side. All call themselves "cuda": each
// reads cuda.runtime and steps back unless it is meant, and of the rest the host keeps the one that
// serves the most cards, then the one of highest rank.
#pragma once

#include <cstdint>
#include <string>

#include "backplane/plugin.h"

namespace backplane::cuda {

struct Build {
    int toolkit = 0;       // 1000 * major + 10 * minor
    bool is_local = false; // made by the site, and not by a packager

    // Higher for a newer toolkit; among equals, for a packager's build.
    int32_t rank() const;

    // Which build this is, and why it may run. Throws Unavailable if cuda.runtime means another.
    std::string choice(const bp_host &host) const;
};

// Defined beside the entry point, which is all that differs from one build to the next.
Build this_build();

} // namespace backplane::cuda
