#version 460
// Applies a row's mask and adjustments to a slice of its logits, and summarizes the slice.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_summary.glsl"

shared uint scores[kSlice];

bool is_nan(uint bits) {
    return (bits & 0x7fffffffu) > 0x7f800000u;
}

// The adjustment starts at this word of the options.
void adjust(uint word) {
    const uint place = args.options.at[word] % kSlice;
    const uint logit = scores[place];
    const uint bias = args.options.at[word + 1];
    const float repeat_penalty = uintBitsToFloat(args.options.at[word + 2]);
    const float v = uintBitsToFloat(logit) + uintBitsToFloat(bias);
    const uint score = floatBitsToUint((v > 0 ? v / repeat_penalty : v * repeat_penalty) -
                                       uintBitsToFloat(args.options.at[word + 3]));
    scores[place] = logit == kMinusInfinity || bias == kMinusInfinity || is_nan(score) ? kMinusInfinity : score;
    args.options.at[word + 1] = logit;
}

// Grid: slices; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint slice = gl_WorkGroupID.x;
    Options options = row_options();
    Words row = row_scores();

    uint logits[kScoresEach];
    [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
        const uint token = slice * kSlice + i * kThreads + thread;
        const uint bits = row.at[min(token, args.width - 1)];
        logits[i] = token < args.width ? bits : kMinusInfinity;
    }
    const uint mask = options.mask;
    uint lowest = ~0u;
    uint highest = 0;
    [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
        const uint token = min(slice * kSlice + i * kThreads + thread, args.width - 1);
        const uint order = is_nan(logits[i]) ? ~0u : order_of(uintBitsToFloat(logits[i]));
        lowest = order >= kLowestOrder ? min(lowest, order) : lowest;
        highest = max(highest, order);
        const bool is_allowed = mask == 0 || (args.options.at[mask + token / 32] >> token % 32 & 1) != 0;
        scores[i * kThreads + thread] = is_allowed ? logits[i] : kMinusInfinity;
    }
    join_extremes(lowest, highest);

    if (options.adjustments != 0) {
        const uint end = args.options.at[options.slice_starts + slice + 1];
        for (uint i = args.options.at[options.slice_starts + slice] + thread; i < end; i += kThreads) {
            adjust(options.adjustments + 4 * i);
        }
    }
    float total = 0;
    [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
        total += share_of_total(order_of(uintBitsToFloat(logits[i])), joined.highest);
    }
    total = workgroup_sum(total); // its barriers also wait for the adjustments

    uvec2 best = uvec2(0);
    [[unroll]] for (uint i = 0; i < kScoresEach; ++i) {
        const uint token = slice * kSlice + i * kThreads + thread;
        const uint score = scores[i * kThreads + thread];
        if (score != logits[i]) {
            row.at[token] = score;
        }
        const uvec2 key = key_of_bits(score, token);
        best = key.x >= kLowestOrder && key.x > best.x ? key : best;
    }
    if (options.group_maxima != 0) {
        atomicMax(args.options.at[options.group_maxima + thread], best.x);
    }
    join_best(best);
    if (thread == 0) {
        row_work().slices[slice] = SliceSummary(joined.best, joined.lowest, joined.highest, total, 0);
    }
}
