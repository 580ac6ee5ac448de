#version 460
// Adds the weights of a span of a row's tokens to the row's histogram.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_bins.glsl"

shared uvec2 below_floor;

// Grid: spans; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    Work work = row_work();
    const Cut cut = work.cut;
    const uvec2 best = work.best;
    uint begin = gl_WorkGroupID.x * args.span;
    uvec2 keys[kScoresEach];
    load_keys(begin, keys); // before anything is waited for
    if (cut.pending == 0 || row_options().group_maxima != 0) {
        return;
    }
    const float inverse_temperature = inverse_temperature_of(cut);
    if (thread == 0) {
        below_floor = uvec2(0);
    }
    clear_bins();

    uvec2 own_below_floor = uvec2(0);
    const uint end = min((gl_WorkGroupID.x + 1) * args.span, args.width);
    for (;;) {
        [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
            if (!is_below(keys[i], cut.last)) {
                const uvec2 weight = weight_of(keys[i], best, inverse_temperature);
                const uint bin = bin_of(cut, keys[i]);
                if (bin == kScoreBins) {
                    own_below_floor = add(own_below_floor, weight);
                } else {
                    ADD_ATOMICALLY(bins[bin], weight)
                }
            }
        }
        begin += kSlice;
        if (begin >= end) {
            break;
        }
        load_keys(begin, keys);
    }
    if (own_below_floor != uvec2(0)) {
        ADD_ATOMICALLY(below_floor, own_below_floor)
    }
    barrier();

    // The low words are all on their way before any carry is needed.
    uint before[kBinsEach];
    [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
        const uint bin = i * kThreads + thread;
        before[i] = bins[bin].y != 0 ? atomicAdd(work.bins[bin].y, bins[bin].y) : 0;
    }
    [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
        const uint bin = i * kThreads + thread;
        const uint high = bins[bin].x + uint(before[i] > ~bins[bin].y);
        if (high != 0) {
            atomicAdd(work.bins[bin].x, high);
        }
    }
    if (thread == 0) {
        ADD_ATOMICALLY(work.below_floor, below_floor)
    }
}
