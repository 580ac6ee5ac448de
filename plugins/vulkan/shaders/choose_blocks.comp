#version 460
// Lists a token's best blocks, from what score_blocks.comp has left. A radix search finds the lowest
// score that is taken, and then each invocation lists those of its own range of blocks.
#include "common.glsl"
#include "attention.glsl"

const uint kThreads = gl_WorkGroupSize.x;
const uint kBins = 256;

shared uint bins[kBins];
shared uvec2 found;             // a bin, and how many scores lie in higher ones
shared uvec2 counts[kThreads];  // of each range's scores above the lowest, and equal to it

uint first_score;

uint order_at(uint block) {
    return order_of(args.partials.at[first_score + block]);
}

// Returns the order of the lowest score that is taken, and how many of that very score are.
uvec2 find_lowest(uint block_count) {
    const uint thread = gl_LocalInvocationID.x;
    uint prefix = 0;
    uint wanted = kChosenBlocks;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (uint bin = thread; bin < kBins; bin += kThreads) {
            bins[bin] = 0;
        }
        barrier();
        for (uint block = thread; block < block_count; block += kThreads) {
            const uint digits = order_at(block) >> shift;
            if (digits / kBins == prefix) {
                atomicAdd(bins[digits % kBins], 1);
            }
        }
        barrier();
        for (uint bin = thread; bin < kBins; bin += kThreads) {
            const uint own = bins[bin];
            uint above = 0;
            for (uint other = own != 0 ? bin + 1 : kBins; other < kBins; ++other) {
                above += bins[other];
            }
            if (above < wanted && above + own >= wanted) {
                found = uvec2(bin, above);
            }
        }
        barrier();
        prefix = prefix * kBins + found.x;
        wanted -= found.y;
    }
    return uvec2(prefix, wanted);
}

// Grid: the tokens of a run; runs.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uvec4 run = args.runs.at[gl_WorkGroupID.y];
    if (gl_WorkGroupID.x >= run.y) {
        return;
    }
    const uint block_count = (run.z + gl_WorkGroupID.x + 1) / kBlockSize;
    const uint first_result = (run.x + gl_WorkGroupID.x) * kChosenBlocks;
    if (block_count <= kChosenBlocks) {
        for (uint i = thread; i < kChosenBlocks; i += kThreads) {
            args.results.at[first_result + i] = i < block_count ? float(i) : -1;
        }
        return;
    }
    first_score = (gl_WorkGroupID.y * kQueries + gl_WorkGroupID.x) * args.split_count;
    const uvec2 lowest = find_lowest(block_count);

    const uint share = divide_up(block_count, kThreads);
    const uint end = min((thread + 1) * share, block_count);
    uvec2 own = uvec2(0);
    for (uint block = thread * share; block < end; ++block) {
        own += uvec2(order_at(block) > lowest.x, order_at(block) == lowest.x);
    }
    counts[thread] = own;
    barrier();
    uvec2 before = uvec2(0);
    for (uint other = 0; other < thread; ++other) {
        before += counts[other];
    }
    for (uint block = thread * share; block < end; ++block) {
        const uint order = order_at(block);
        if (order > lowest.x || (order == lowest.x && before.y < lowest.y)) {
            args.results.at[first_result + before.x + min(before.y, lowest.y)] = float(block);
        }
        before += uvec2(order > lowest.x, order == lowest.x);
    }
}
