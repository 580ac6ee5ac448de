#version 460
// Adds the weights of a span of a row's tokens to the row's histogram.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_bins.glsl"

shared uvec2 below_floor;

// Grid: spans; rows; and a second layer for the draw that follows top-p.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    Work work = row_work();
    Cut cut = work.cut;
    const uvec2 best = work.best;
    uint begin = gl_WorkGroupID.x * args.span;
    uvec2 keys[kScoresEach];
    load_keys(begin, keys); // before anything is waited for
    const bool is_for_draw = gl_WorkGroupID.z == 1;
    const bool follows_top_p = cut.pending == kCutDraw && (row_options().cuts & kCutTopP) != 0;
    if (cut.pending == 0 || row_options().group_maxima != 0 || follows_top_p ||
        (is_for_draw && current_cut(cut) != kCutTopP)) {
        return;
    }
    if (is_for_draw) {
        cut.pending = kCutDraw;
        cut_unlikely(cut, value_of(best.x));
    }
    const uint first_bin = is_for_draw ? kScoreBins : 0;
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
        before[i] = bins[bin].y != 0 ? atomicAdd(work.bins[first_bin + bin].y, bins[bin].y) : 0;
    }
    [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
        const uint bin = i * kThreads + thread;
        const uint high = bins[bin].x + uint(before[i] > ~bins[bin].y);
        if (high != 0) {
            atomicAdd(work.bins[first_bin + bin].x, high);
        }
    }
    if (thread == 0 && !is_for_draw) {
        ADD_ATOMICALLY(work.below_floor, below_floor)
    }
}
