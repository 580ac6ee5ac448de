#version 460
// The Hadamard transform. A workgroup takes a span of whole runs through shared memory.
#include "common.glsl"

layout(constant_id = 0) const uint kSize = 2;
layout(constant_id = 1) const uint kSpan = 2;
layout(local_size_x_id = 2) in;

layout(push_constant) uniform Arguments {
    Floats values;
    Floats signs_before; // either may be null
    Floats signs_after;
    Floats results;
    uint width;
} args;

shared float span[kSpan];

// Grid: spans; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint first = gl_WorkGroupID.x * kSpan;
    const uint row = gl_WorkGroupID.y * args.width;
    [[unroll]] for (uint i = 0; i < kSpan; i += gl_WorkGroupSize.x) {
        const uint column = min(first + i + thread, args.width - 1);
        const float factor = IS_GIVEN(args.signs_before) ? args.signs_before.at[column] : 1;
        span[i + thread] = args.values.at[row + column] * factor * inversesqrt(kSize);
    }
    for (uint gap = 1; gap < kSize; gap *= 2) {
        barrier();
        [[unroll]] for (uint i = 0; i < kSpan / 2; i += gl_WorkGroupSize.x) {
            const uint at = 2 * (i + thread) - ((i + thread) & (gap - 1));
            const float low = span[at];
            const float high = span[at + gap];
            span[at] = low + high;
            span[at + gap] = low - high;
        }
    }
    barrier();
    [[unroll]] for (uint i = 0; i < kSpan; i += gl_WorkGroupSize.x) {
        const uint column = first + i + thread;
        if (column < args.width) {
            const float factor = IS_GIVEN(args.signs_after) ? args.signs_after.at[column] : 1;
            args.results.at[row + column] = span[i + thread] * factor;
        }
    }
}
