// What the blocks that split a context leave, and how that is merged.
#pragma once

#include "../attention_arguments.hpp"
#include "common.cuh"

namespace backplane::cuda {

// A softmax before its division, for one query head.
template <int Size>
struct Partial {
    float weighted[Size];
    float highest;
    float total;
};

struct Merged {
    float2 weighted;
    float highest;
    float total;
};

// Two elements of `count` partials that lie `stride` apart. The whole warp works on one head. All
// loads are asked for before any is used, so that they take the time of one.
template <int Size>
BP_DEVICE Merged merge(const Partial<Size> *partials, uint32_t stride, uint32_t count,
                       uint32_t element) {
    const auto pair_at = [&](const float *from) {
        return __ldcg(reinterpret_cast<const float2 *>(from));
    };
    const auto [own_highest, own_total] =
        pair_at(&partials[min(lane_index(), count - 1) * stride].highest);
    float2 pairs[kMaxSplits];
    BP_UNROLL
    for (uint32_t i = 0; i < kMaxSplits; ++i) {
        pairs[i] = i < count ? pair_at(&partials[i * stride].weighted[element]) : float2{};
    }

    Merged merged{.highest = reduce_lanes(own_highest, Highest{})};
    const float own_share = lane_index() < count ? two_to(own_highest - merged.highest) : 0;
    merged.total = reduce_lanes(own_share * own_total, Sum{});
    BP_UNROLL
    for (uint32_t i = 0; i < kMaxSplits; ++i) {
        const float share = __shfl_sync(kAllLanes, own_share, i);
        merged.weighted.x += share * pairs[i].x;
        merged.weighted.y += share * pairs[i].y;
    }
    return merged;
}

} // namespace backplane::cuda
