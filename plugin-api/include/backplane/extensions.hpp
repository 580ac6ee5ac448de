// For plugins written in C++. No part of the ABI.
#pragma once

#include "backplane/profiling.hpp"
#include "backplane/streaming.h"

namespace backplane::plugin {

// A bp_plugin.extension for a plugin that has profiles, and whose devices can all stream.
template <class Program>
const void *find_profile_or_streaming_extension(const char *name) {
    static constexpr bp_streaming kStreaming{sizeof(bp_streaming),
                                             [](const bp_device *) { return true; }};
    return name == std::string_view(BP_EXTENSION_STREAMING) ? &kStreaming
                                                            : find_profile_extension<Program>(name);
}

} // namespace backplane::plugin
