#version 460
// Chooses a token's experts. There are few, so each finds its rank by counting those before it,
// which takes no barriers.
#include "common.glsl"

layout(constant_id = 0) const uint kExperts = 1;
layout(constant_id = 1) const bool kBySigmoid = false;
layout(constant_id = 2) const uint kGroups = 1;
layout(constant_id = 3) const uint kChosenGroups = 1;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats scores;
    Floats factors; // may be null, as may the next
    Floats biases;
    Floats results;
    uint count;
    uint shares_among_all;
} args;

#include "workgroup_sum.glsl"

const uint kQuads = (kExperts + 3) / 4;
shared uvec4 keys[kQuads]; // padded with the lowest
shared uint chosen[kMostChoices];

shared uint merits[kGroups]; // as keys

// No expert's key is 0, which is left to the padding and to the groups that are not chosen.
uint key_of(uint first, uint expert) {
    const float score = args.scores.at[first + expert];
    return max(1, order_of(kBySigmoid ? sigmoid(score) + (IS_GIVEN(args.biases) ? args.biases.at[expert] : 0) : score));
}

void drop_groups() {
    const uint kSize = kExperts / kGroups;
    for (uint group = gl_LocalInvocationID.x; group < kGroups; group += kRowThreads) {
        uvec2 best = uvec2(0);
        for (uint expert = group * kSize; expert < (group + 1) * kSize; ++expert) {
            const uint key = keys[expert / 4][expert % 4];
            best = uvec2(max(best.x, key), max(best.y, min(best.x, key)));
        }
        merits[group] = kBySigmoid ? order_of(value_of(best.x) + value_of(best.y)) : best.x;
    }
    barrier();
    for (uint quad = gl_LocalInvocationID.x; quad < kQuads; quad += kRowThreads) {
        const uvec4 groups = min((4 * quad + uvec4(0, 1, 2, 3)) / kSize, kGroups - 1);
        uvec4 better = uvec4(0);
        for (uint other = 0; other < kGroups; ++other) {
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                const uint own = merits[groups[i]];
                better[i] += uint(merits[other] > own || (merits[other] == own && other < groups[i]));
            }
        }
        keys[quad] *= uvec4(lessThan(better, uvec4(kChosenGroups)));
    }
    barrier();
}

// Grid: rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint first = gl_WorkGroupID.x * kExperts;
    for (uint quad = thread; quad < kQuads; quad += kRowThreads) {
        uvec4 four;
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            four[i] = 4 * quad + i < kExperts ? key_of(first, 4 * quad + i) : 0;
        }
        keys[quad] = four;
    }
    barrier();
    if (kGroups > 1) {
        drop_groups();
    }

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
    const float own =
        kBySigmoid ? sigmoid(args.scores.at[first + expert]) : exp(value_of(keys[expert / 4][expert % 4]) - highest);
    float total = 0;
    if (args.shares_among_all != 0 && kBySigmoid) {
        total = float(thread == 0);
    } else if (args.shares_among_all != 0) {
        for (uint i = thread; i < kExperts; i += kRowThreads) {
            total += exp(args.scores.at[first + i] - highest);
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
