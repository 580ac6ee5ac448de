// For a workgroup that ends with the results of one query, which it may hand over.
#include "byte_groups.glsl"

shared float head_results[8 * kOctets];

vec4 unrounded_four(uint index) {
    return FOUR_OF(head_results, index);
}

// The whole workgroup calls it. `index` counts the queries, as in attention.glsl.
void hand_over_head(uint index) {
    const uint thread = gl_LocalInvocationID.x;
    barrier();
    if (thread < 2 * kGroups) {
        round_half_group(args.next_operand, index * kGroups + thread / 2, thread % 2, thread / 2);
    }
}
