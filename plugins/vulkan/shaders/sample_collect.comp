#version 460
// Lists those of a span of a row's tokens that are in the bin of the cut. Each workgroup finds that
// bin for itself, which takes less time than another dispatch.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_bins.glsl"

// Grid: spans; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    Work work = row_work();
    const Cut cut = work.cut;
    if (cut.pending == 0) {
        return;
    }

    uint wanted = 0;
    if (row_options().group_maxima == 0) {
        for (uint bin = thread; bin < kScoreBins; bin += kThreads) {
            bins[bin] = work.bins[bin];
        }
        uvec2 total;
        const uvec2 above = scan_bins(total);
        uvec2 target = target_of(cut, add(total, work.below_floor));
        wanted = find_bin(above, target);
        if (gl_GlobalInvocationID.x == 0) {
            work.bin = wanted;
            work.target = target;
        }
    }

    const uvec2 best = work.best;
    bool has_rival = false;
    const uint end = min((gl_WorkGroupID.x + 1) * args.span, args.width);
    for (uint begin = gl_WorkGroupID.x * args.span; begin < end; begin += kSlice) {
        uvec2 keys[kScoresEach];
        load_keys(begin, keys);
        uint found = 0;
        [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
            found |= uint(is_in_bin(cut, keys[i], wanted)) << i;
            has_rival = has_rival || (!is_below(keys[i], cut.last) && keys[i] != best);
        }
        if (found != 0) {
            uint place = atomicAdd(work.list_length, bitCount(found));
            [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
                if ((found >> i & 1) != 0 && place < kListLength) {
                    work.list[place++] = keys[i];
                }
            }
        }
    }
    if (has_rival) {
        work.has_rival = 1;
    }
}
