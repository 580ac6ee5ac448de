#version 460
// Joins the softmaxes that the splits of a context have left.
#include "common.glsl"
#include "attention.glsl"
#include "head_results.glsl"

shared vec2 statistics[kRowThreads]; // each split's highest score and total

// Grid: query heads; tokens.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint query = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    const uint first = partial_of(query, 0);
    if (thread < args.split_count) {
        const uint at = first + thread * kPartialSize + kHeadSize;
        statistics[thread] = vec2(args.partials.at[at], args.partials.at[at + 1]);
    }
    barrier();

    float highest = kBelowAnyScore;
    for (uint split = 0; split < args.split_count; ++split) {
        highest = max(highest, statistics[split].x);
    }
    for (uint element = thread; element < kHeadSize; element += kRowThreads) {
        vec2 sums = vec2(0); // weighted, and total
        for (uint batch = 0; batch < args.split_count; batch += 16) {
            [[unroll]] for (uint i = 0; i < 16; ++i) { // so that all these loads are in flight
                const uint split = min(batch + i, args.split_count - 1);
                const float share = batch + i == split ? exp(statistics[split].x - highest) : 0;
                sums += share * vec2(args.partials.at[first + split * kPartialSize + element], statistics[split].y);
            }
        }
        head_results[element] = sums.x * normalizer(query, highest, sums.y);
        args.results.at[query * kHeadSize + element] = head_results[element];
    }
    if (IS_GIVEN(args.next_operand)) {
        hand_over_head(query);
    }
}
