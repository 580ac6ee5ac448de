#version 460
// Lists those of a span of a row's tokens that are in the bin of the cut. Each workgroup finds that
// bin for itself, which takes less time than another dispatch.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_bins.glsl"

shared uint any_rival;

// Grid: spans; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    Work work = row_work();
    const Cut cut = work.cut;
    const uvec2 best = work.best;
    const uvec2 below_floor = work.below_floor;
    const bool is_listed = row_options().group_maxima != 0;

    // These are asked for before anything is waited for.
    uint begin = gl_WorkGroupID.x * args.span;
    uvec2 keys[kScoresEach];
    load_keys(begin, keys);
    uvec2 own_bins[kBinsEach];
    [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
        own_bins[i] = work.bins[i * kThreads + thread];
    }
    if (cut.pending == 0) {
        return;
    }

    if (thread == 0) {
        any_rival = 0;
    }
    barrier();
    uint wanted = 0;
    if (!is_listed) {
        [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
            bins[i * kThreads + thread] = own_bins[i];
        }
        uvec2 total;
        const uvec2 above = scan_bins(total);
        uvec2 target = target_of(cut, add(total, below_floor));
        wanted = find_bin(above, target);
        if (gl_GlobalInvocationID.x == 0) {
            work.bin = wanted;
            work.target = target;
        }
    }

    bool has_rival = false;
    const uint end = min((gl_WorkGroupID.x + 1) * args.span, args.width);
    for (;;) {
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
        begin += kSlice;
        if (begin >= end) {
            break;
        }
        load_keys(begin, keys);
    }

    // Stores to one place in memory take turns, so each workgroup makes at most one.
    if (has_rival) {
        atomicOr(any_rival, 1);
    }
    barrier();
    if (thread == 0 && any_rival != 0) {
        work.has_rival = 1;
    }
}
