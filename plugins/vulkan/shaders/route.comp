#version 460
// Chooses a token's experts. There are few, so each finds its rank by counting those before it,
// which takes no barriers.
#include "common.glsl"

layout(constant_id = 0) const uint kExperts = 1;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats scores;
    Floats factors; // may be null
    Floats results;
    uint count;
    uint shares_among_all;
} args;

#include "workgroup_sum.glsl"

const uint kQuads = (kExperts + 3) / 4;
shared uvec4 keys[kQuads]; // padded with the lowest
shared uint chosen[kMostChoices];

// Grid: rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint first = gl_WorkGroupID.x * kExperts;
    for (uint quad = thread; quad < kQuads; quad += kRowThreads) {
        uvec4 four;
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            four[i] = 4 * quad + i < kExperts ? order_of(args.scores.at[first + 4 * quad + i]) : 0;
        }
        keys[quad] = four;
    }
    barrier();

    for (uint expert = thread; expert < kExperts; expert += kRowThreads) {
        const uint key = keys[expert / 4][expert % 4];
        uint rank = 0;
        for (uint quad = 0; quad < kQuads; ++quad) {
            const uvec4 others = keys[quad];
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                rank += uint(others[i] > key || (others[i] == key && 4 * quad + i < expert));
            }
        }
        if (rank < args.count) {
            chosen[rank] = expert;
        }
    }
    barrier();

    const float highest = value_of(keys[chosen[0] / 4][chosen[0] % 4]);
    const uint expert = chosen[min(thread, args.count - 1)];
    const float own = exp(value_of(keys[expert / 4][expert % 4]) - highest);
    float total = 0;
    if (args.shares_among_all != 0) {
        for (uint i = thread; i < kExperts; i += kRowThreads) {
            total += exp(value_of(keys[i / 4][i % 4]) - highest);
        }
    } else if (thread < args.count) {
        total = own;
    }
    total = workgroup_sum(total);

    if (thread < args.count) {
        const uint result = gl_WorkGroupID.x * 2 * args.count + thread;
        args.results.at[result] = float(expert);
        args.results.at[result + args.count] = own / total * (IS_GIVEN(args.factors) ? args.factors.at[expert] : 1);
    }
}
