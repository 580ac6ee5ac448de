#version 460
// Top-k in two dispatches. In the first each workgroup ranks a slice of a row, and leaves a list
// in the form of BP_OP_TOP_K; the second ranks what those lists hold.
#include "common.glsl"
#include "keys.glsl"

layout(constant_id = 0) const bool kMerges = false;
layout(local_size_x = kRowThreads) in;

layout(push_constant) uniform Arguments {
    Floats values;
    Floats lists; // [row][slice]
    Floats results;
    Words choices; // may be null
    uint width;
    uint count;
    uint slice_count;
} args;

shared uvec2 shares[kRowThreads];

// Of keys the greatest, or of floats in x the sum.
uvec2 reduce(uvec2 share, bool sums) {
    const uint thread = gl_LocalInvocationID.x;
    barrier();
    shares[thread] = share;
    for (uint distance = kRowThreads / 2; distance > 0; distance /= 2) {
        barrier();
        if (thread < distance) {
            const uvec2 other = shares[thread + distance];
            share = sums ? floatBitsToUint(uintBitsToFloat(share) + uintBitsToFloat(other))
                         : is_below(share, other) ? other : share;
            shares[thread] = share;
        }
    }
    barrier();
    return shares[0];
}

// Grid: slices, or 1 to merge; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint row = gl_WorkGroupID.y;
    const uint list_size = 2 * args.count + 1;
    const uint first_list = row * args.slice_count * list_size;
    const uint slice_size = divide_up(args.width, args.slice_count);
    const uint begin = gl_WorkGroupID.x * slice_size;
    const uint size = kMerges ? args.slice_count * args.count : min(slice_size, args.width - begin);
    Floats results = Floats(kMerges ? uvec2(args.results) : uvec2(args.lists));
    const uint result = kMerges ? row * list_size : first_list + gl_WorkGroupID.x * list_size;

    // An invocation looks through its keys again only after one of its own has won.
    uvec2 winner = uvec2(~0u);
    uvec2 mine = winner;
    float highest = 0;
    for (uint rank = 0; rank < args.count; ++rank) {
        if (mine == winner) {
            mine = uvec2(0);
            for (uint i = thread; i < size; i += kRowThreads) {
                const uint entry = first_list + i % args.slice_count * list_size + i / args.slice_count;
                const uvec2 key = kMerges ? make_key(args.lists.at[entry + args.count], uint(args.lists.at[entry]))
                                          : make_key(args.values.at[row * args.width + begin + i], begin + i);
                mine = is_below(key, winner) && is_below(mine, key) ? key : mine;
            }
        }
        winner = reduce(mine, false);
        highest = rank == 0 ? max(value_of(winner.x), kBelowAnyScore) : highest;
        if (thread == 0) {
            results.at[result + rank] = float(~winner.y);
            results.at[result + args.count + rank] = value_of(winner.x);
            if (kMerges && rank == 0 && IS_GIVEN(args.choices)) {
                args.choices.at[row] = ~winner.y;
            }
        }
    }

    float total = 0;
    for (uint i = thread; i < (kMerges ? args.slice_count : size); i += kRowThreads) {
        total += exp((kMerges ? args.lists.at[first_list + i * list_size + 2 * args.count]
                              : args.values.at[row * args.width + begin + i]) - highest);
    }
    total = uintBitsToFloat(reduce(uvec2(floatBitsToUint(total), 0), true).x);
    if (thread == 0) {
        results.at[result + 2 * args.count] = total == 0 ? kBelowAnyScore : highest + log(total);
    }
}
