// For plugins written in C++. No part of the ABI.
#pragma once

#include "backplane/memory.h"
#include "backplane/profiling.hpp"
#include "backplane/streaming.h"

namespace backplane::plugin {

// Fills in the status of a device's memory, or throws.
using MemoryQuery = void(const bp_device &device, bp_memory_status &status);

// A bp_plugin.extension for a plugin that has profiles and can tell its free memory.
template <class Program, MemoryQuery *query>
const void *find_profile_or_memory_extension(const char *name) {
    static constexpr bp_memory_query kMemory{
        sizeof(bp_memory_query),
        [](const bp_device *device, bp_memory_status *status, bp_error *error) {
            return guarded(error, [&] { query(*device, *status); });
        }};
    return name == std::string_view(BP_EXTENSION_MEMORY) ? &kMemory
                                                         : find_profile_extension<Program>(name);
}

// The same for a plugin whose devices can also stream weights.
template <class Program, MemoryQuery *query>
const void *find_gpu_extension(const char *name) {
    static constexpr bp_streaming kStreaming{sizeof(bp_streaming),
                                             [](const bp_device *) { return true; }};
    return name == std::string_view(BP_EXTENSION_STREAMING)
               ? &kStreaming
               : find_profile_or_memory_extension<Program, query>(name);
}

} // namespace backplane::plugin
