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
    if (cut.pending == 0 || row_options().group_maxima != 0) {
        return;
    }
    const uvec2 best = work.best;
    const float inverse_temperature = inverse_temperature_of(cut);
    if (thread == 0) {
        below_floor = uvec2(0);
    }
    clear_bins();

    uvec2 own_below_floor = uvec2(0);
    const uint end = min((gl_WorkGroupID.x + 1) * args.span, args.width);
    for (uint begin = gl_WorkGroupID.x * args.span; begin < end; begin += kSlice) {
        uvec2 keys[kScoresEach];
        load_keys(begin, keys);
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
    }
    if (own_below_floor != uvec2(0)) {
        ADD_ATOMICALLY(below_floor, own_below_floor)
    }
    barrier();

    for (uint bin = thread; bin < kScoreBins; bin += kThreads) {
        const uvec2 weight = bins[bin];
        if (weight != uvec2(0)) {
            ADD_ATOMICALLY(work.bins[bin], weight)
        }
    }
    if (thread == 0) {
        ADD_ATOMICALLY(work.below_floor, below_floor)
    }
}
