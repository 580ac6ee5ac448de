#version 460
// Deals a step's choices into blocks that each have one expert, so that they can share its weights.
// Blocks that are left over get the length 0.
//
// Their order differs from run to run, but no result depends on a choice's neighbours.
#include "common.glsl"

layout(constant_id = 0) const uint kExperts = 1;
layout(local_size_x_id = 1) in;

layout(push_constant) uniform Arguments {
    Floats routing;
    Words blocks;
    uint tokens;
    uint count; // of each token's choices
    uint block_size;
    uint block_count;
} args;

shared uint places[kExperts]; // how many choices an expert has, and later the place of its next
shared uint blocks_used;

// Grid: one workgroup.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint stride = gl_WorkGroupSize.x;
    const uint block_words = kBlockHeader + args.block_size;
    for (uint expert = thread; expert < kExperts; expert += stride) {
        places[expert] = 0;
    }
    if (thread == 0) {
        blocks_used = 0;
    }
    barrier();

    for (uint choice = thread; choice < args.tokens * args.count; choice += stride) {
        atomicAdd(places[expert_of(args.routing, args.count, choice)], 1);
    }
    barrier();

    for (uint expert = thread; expert < kExperts; expert += stride) {
        const uint total = places[expert];
        uint block = atomicAdd(blocks_used, divide_up(total, args.block_size));
        places[expert] = block * args.block_size;
        for (uint dealt = 0; dealt < total; dealt += args.block_size, ++block) {
            args.blocks.at[block * block_words + kBlockExpert] = expert;
            args.blocks.at[block * block_words + kBlockLength] = min(args.block_size, total - dealt);
        }
    }
    barrier();

    for (uint choice = thread; choice < args.tokens * args.count; choice += stride) {
        const uint place = atomicAdd(places[expert_of(args.routing, args.count, choice)], 1);
        args.blocks.at[place / args.block_size * block_words + kBlockHeader + place % args.block_size] = choice;
    }
    for (uint block = blocks_used + thread; block < args.block_count; block += stride) {
        args.blocks.at[block * block_words + kBlockLength] = 0;
    }
}
