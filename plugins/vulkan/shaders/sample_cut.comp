#version 460
// Finds a cut among the tokens that sample_collect has listed. Histograms of their keys narrow them
// down until each has an invocation of its own, which adds up the weights above it.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_bins.glsl"

shared uvec2 few[kThreads];
shared uint few_count;
shared uvec2 lowest_words; // of the keys in question, each word by itself
shared uvec2 highest_words;
shared uvec2 sum;
shared uint found_rank;
shared uvec2 found_key;

// Where the list has overflowed, as it does with thousands of ties, the row is searched again.
Cut collected;
uint collected_bin;
bool is_complete;
uint candidate_count;

// This invocation's first entries of the list, which are usually all that it has.
const uint kNearEach = 4;
uvec2 near_list[kNearEach];

// Returns zero for a token that is not in question.
uvec2 candidate(uint index, uvec2 low, uvec2 high) {
    uvec2 key;
    if (is_complete && index < kNearEach * kThreads) {
        key = near_list[0];
        [[unroll]] for (uint i = 1; i < kNearEach; ++i) {
            key = index >= i * kThreads ? near_list[i] : key;
        }
    } else if (is_complete) {
        key = row_work().list[index];
    } else {
        key = key_of_bits(row_scores().at[index], index);
        key = is_in_bin(collected, key, collected_bin) ? key : uvec2(0);
    }
    return is_below(key, low) || is_below(high, key) ? uvec2(0) : key;
}

// Notes the number, the bounds and, if asked, the weight of the keys in a range, and the first few of them.
void survey(uvec2 low, uvec2 high, uvec2 best, float inverse_temperature, bool weighs) {
    barrier();
    if (gl_LocalInvocationID.x == 0) {
        few_count = 0;
        lowest_words = uvec2(~0u);
        highest_words = uvec2(0);
        sum = uvec2(0);
        found_rank = 0;
        found_key = best;
    }
    barrier();
    uvec2 lowest = uvec2(~0u);
    uvec2 highest = uvec2(0);
    uvec2 weight = uvec2(0);
    for (uint i = gl_LocalInvocationID.x; i < candidate_count; i += kThreads) {
        const uvec2 key = candidate(i, low, high);
        if (key != uvec2(0)) {
            const uint place = atomicAdd(few_count, 1);
            if (place < kThreads) {
                few[place] = key;
            }
            lowest = min(lowest, key);
            highest = max(highest, key);
            weight = weighs ? add(weight, weight_of(key, best, inverse_temperature)) : weight;
        }
    }
    if (highest != uvec2(0) && candidate_count > kThreads) { // Only `narrow` needs the bounds.
        atomicMin(lowest_words.x, lowest.x);
        atomicMin(lowest_words.y, lowest.y);
        atomicMax(highest_words.x, highest.x);
        atomicMax(highest_words.y, highest.y);
    }
    if (weight != uvec2(0)) {
        ADD_ATOMICALLY(sum, weight)
    }
    barrier();
}

// Shrinks the range to a thousandth. It goes by the scores, or by the indices once those are equal.
void narrow(inout uvec2 low, inout uvec2 high, inout uvec2 target, uvec2 best, float inverse_temperature) {
    const bool is_tied = lowest_words.x == highest_words.x;
    const uint top = is_tied ? highest_words.y : highest_words.x;
    const uint span = top - (is_tied ? lowest_words.y : lowest_words.x);
    const uint shift = max(findMSB(span) + 1 - findMSB(kScoreBins), 0);
    clear_bins();
    for (uint i = gl_LocalInvocationID.x; i < candidate_count; i += kThreads) {
        const uvec2 key = candidate(i, low, high);
        if (key != uvec2(0)) {
            const uint bin = (top - (is_tied ? key.y : key.x)) >> shift;
            const uvec2 weight = weight_of(key, best, inverse_temperature);
            ADD_ATOMICALLY(bins[bin], weight)
        }
    }
    uvec2 total;
    const uint bin = find_bin(scan_bins(total), target);
    const uint first = top - (bin << shift);
    const uint last = top - min(((bin + 1) << shift) - 1, span);
    const uvec2 bottom = is_tied ? uvec2(highest_words.x, last) : uvec2(last, 0);
    low = is_below(low, bottom) ? bottom : low;
    high = is_tied ? uvec2(highest_words.x, first) : uvec2(first, ~0u);
}

// Returns the first of the few at which the running sum exceeds the target, or else the last that
// weighs anything.
uvec2 pick_among_few(uvec2 target, uvec2 best, float inverse_temperature) {
    const uint thread = gl_LocalInvocationID.x;
    const uint count = few_count;
    const uvec2 key = thread < count ? few[thread] : best;
    const uvec2 weight = weight_of(key, best, inverse_temperature);
    thread_sums[thread] = weight;
    barrier();
    uint rank = 0;
    if (thread < count) {
        uvec2 above = uvec2(0);
        for (uint first = 0; first < count; first += 8) {
            [[unroll]] for (uint i = 0; i < 8; ++i) {
                const uvec2 other = few[first + i];
                const uvec2 other_weight = thread_sums[first + i];
                const uint is_above = uint(first + i < count) & uint(is_below(key, other));
                above = add(above, is_above * other_weight);
                rank += is_above;
            }
        }
        atomicMax(found_rank, weight != uvec2(0) && !is_below(target, above) ? rank : 0);
    }
    barrier();
    if (thread < count && rank == found_rank) {
        found_key = key;
    }
    barrier();
    return found_key;
}

// Grid: 1; rows.
void main() {
    Work work = row_work();
    Cut cut = work.cut;
    const bool is_listed = row_options().group_maxima != 0;
    const uvec2 best = work.best;
    collected = cut;
    collected_bin = work.bin;
    is_complete = work.list_length <= kListLength;
    candidate_count = is_complete ? work.list_length : args.width;
    bool has_rival = work.has_rival != 0;
    const uvec2 target_in_bin = work.target;
    const vec2 extremes = vec2(work.lowest, work.highest);
    [[unroll]] for (uint i = 0; i < kNearEach; ++i) {
        near_list[i] = work.list[i * kThreads + gl_LocalInvocationID.x];
    }
    uvec2 draw_bins[kBinsEach];
    [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
        draw_bins[i] = work.bins[kScoreBins + i * kThreads + gl_LocalInvocationID.x];
    }
    if (cut.pending == 0) { // only now, so that all those loads take the time of one
        return;
    }

    const bool keeps_bins = !is_listed && current_cut(cut) == kCutTopP;
    do {
        const float inverse_temperature = inverse_temperature_of(cut);
        uvec2 low = cut.last;
        uvec2 high = uvec2(~0u);
        uvec2 target = target_in_bin;
        for (bool is_first = true;; is_first = false) {
            survey(low, high, best, inverse_temperature, is_first && is_listed);
            if (is_first && is_listed) {
                target = target_of(cut, sum);
                has_rival = few_count > 1;
            }
            if (few_count <= kThreads) {
                break;
            }
            narrow(low, high, target, best, inverse_temperature);
        }
        cut.last = pick_among_few(target, best, inverse_temperature);
        cut.pending -= current_cut(cut);
        if (cut.pending == 0) {
            choose(cut.last, has_rival);
        } else if (keeps_bins) {
            // The draw's histogram ends within the bin of top-p's cut.
            cut_unlikely(cut, value_of(best.x));
            survey(cut.last, uvec2(~0u), best, inverse_temperature_of(cut), true);
            [[unroll]] for (uint i = 0; i < kBinsEach; ++i) {
                const uint bin = i * kThreads + gl_LocalInvocationID.x;
                work.bins[bin] = bin < collected_bin ? draw_bins[i] : bin == collected_bin ? sum : uvec2(0);
            }
        } else {
            enter(cut, value_of(best.x), extremes.x, extremes.y);
        }
    } while (is_listed && cut.pending != 0);
    leave(cut, !keeps_bins);
}
