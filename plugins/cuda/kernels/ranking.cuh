// The order in which top-k and routing choose.
#pragma once

#include "common.cuh"

namespace backplane::cuda {

// Keys order as elements do, and among equals the lower index is the greater. Zero is no element.
using Key = unsigned long long;

BP_DEVICE Key make_key(float value, uint32_t index) {
    const uint32_t bits = __float_as_uint(value + 0.0f); // which makes -0 the same as 0
    return Key{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~index;
}

BP_DEVICE uint32_t index_of(Key key) {
    return ~static_cast<uint32_t>(key);
}

BP_DEVICE float value_of(Key key) {
    const auto ordered = static_cast<uint32_t>(key >> 32);
    return __uint_as_float(ordered >> 31 != 0 ? ordered & 0x7fffffff : ~ordered);
}

// Calls found(rank, key) in every thread for the `count` greatest of `size` keys, in order. A
// thread looks through its keys again only after one of its own has won.
template <class KeyAt, class Found>
BP_DEVICE void rank_keys(uint32_t count, uint32_t size, KeyAt key_at, Found found) {
    Key winner = ~Key{0};
    Key mine = winner;
    for (uint32_t rank = 0; rank < count; ++rank) {
        if (mine == winner) {
            mine = 0;
            for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
                const Key key = key_at(i);
                mine = key < winner ? max(mine, key) : mine;
            }
        }
        winner = reduce_block(mine, Highest{});
        found(rank, winner);
    }
}

} // namespace backplane::cuda
