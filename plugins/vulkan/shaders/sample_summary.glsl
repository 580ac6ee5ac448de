// Joins the summaries that the invocations of a workgroup have made of their parts of a row.
#include "workgroup_sum.glsl"

shared SliceSummary joined;

const SliceSummary kEmptySummary = SliceSummary(uvec2(0), ~0u, 0, 0.0, 0);

// Returns exp(logit - highest) for two orders, and 0 for a logit that is no number.
float share_of_total(uint logit, uint highest) {
    return logit >= kLowestOrder && highest <= kHighestOrder
               ? exp(max(value_of(logit) - value_of(highest), -100.0))
               : 0;
}

void join_extremes(uint lowest, uint highest) {
    if (gl_LocalInvocationID.x == 0) {
        joined = kEmptySummary;
    }
    barrier();
    atomicMin(joined.lowest, lowest);
    atomicMax(joined.highest, highest);
    barrier();
}

void join_best(uvec2 best) {
    atomicMax(joined.best.x, best.x);
    barrier();
    if (best.x == joined.best.x) {
        atomicMax(joined.best.y, best.y);
    }
    barrier();
}
