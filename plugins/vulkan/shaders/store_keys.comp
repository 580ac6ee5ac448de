#version 460
// Rotates the keys of a step, and writes them and the values to the cache.
#include "common.glsl"
#include "attention.glsl"

// Grid: cached heads; runs.
void main() {
    const uvec4 run = args.runs.at[gl_WorkGroupID.y];
    for (uint i = gl_LocalInvocationID.x; i < run.y * kStoredOctets; i += kRowThreads) {
        const uint token = i / kStoredOctets;
        store_octet(run.x + token, (kKind == kEncoder ? run.x : run.z) + token, run.w, gl_WorkGroupID.x,
                    i % kStoredOctets);
    }
}
