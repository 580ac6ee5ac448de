#version 460
// Merges the summaries of a row's slices, and either chooses the best token or sets up the first cut.
#include "common.glsl"
#include "sampling.glsl"
#include "sample_summary.glsl"

shared uint group_maxima[kThreads];
shared uint kth_maximum;

// Each group holds every so many tokens, so the best ones, which often have low numbers, spread
// over the groups. Few more than k tokens then reach the k-th best of the groups' maxima.
uint floor_of_top_k(Options options) {
    const uint thread = gl_LocalInvocationID.x;
    const uint own = args.options.at[options.group_maxima + thread];
    group_maxima[thread] = own;
    barrier();
    uint rank = 0;
    for (uint i = 0; i < kThreads; ++i) {
        rank += uint(group_maxima[i] > own || (group_maxima[i] == own && i < thread));
    }
    if (rank == options.top_k - 1) {
        kth_maximum = own;
    }
    barrier();
    return kth_maximum;
}

// Grid: 1; rows.
void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint slice_count = divide_up(args.width, kSlice);
    Options options = row_options();
    Work work = row_work();

    SliceSummary own = kEmptySummary;
    for (uint slice = thread; slice < slice_count; slice += kThreads) {
        const SliceSummary summary = work.slices[slice];
        own.best = is_below(own.best, summary.best) ? summary.best : own.best;
        own.lowest = min(own.lowest, summary.lowest);
        own.highest = max(own.highest, summary.highest);
    }
    join_extremes(own.lowest, own.highest);
    join_best(own.best);
    for (uint slice = thread; slice < slice_count; slice += kThreads) {
        own.total += work.slices[slice].total * share_of_total(work.slices[slice].highest, joined.highest);
    }
    const float total = workgroup_sum(own.total);

    const uvec2 best = joined.highest == ~0u ? uvec2(0) : joined.best;
    const float lowest = value_of(joined.lowest);
    const float highest = value_of(joined.highest);
    if (thread == 0) {
        args.results.at[kResults * gl_WorkGroupID.y + 2] = floatBitsToUint(total == 0 ? highest : highest + log(total));
        work.best = best;
        work.lowest = lowest;
        work.highest = highest;
    }

    const bool has_choice = best == uvec2(0) || best.x > kHighestOrder;
    Cut cut = Cut(uvec2(kLowestOrder, 0), has_choice ? 0 : options.cuts, 0.0, 0.0, 0.0);
    if (cut.pending == 0) {
        choose(best, false);
    } else {
        if (options.group_maxima != 0) {
            cut.last.x = max(cut.last.x, floor_of_top_k(options));
        }
        enter(cut, value_of(best.x), lowest, highest);
    }
    leave(cut, true);
}
