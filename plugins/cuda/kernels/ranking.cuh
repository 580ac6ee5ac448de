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
// thread keeps its first `Kept` keys sorted in registers. It looks through any others again only
// after one of those has won.
template <int Kept, class KeyAt, class Found>
BP_DEVICE void rank_keys(uint32_t count, uint32_t size, KeyAt key_at, Found found) {
    Key kept[Kept];
    BP_UNROLL
    for (int i = 0; i < Kept; ++i) {
        const uint32_t index = i * blockDim.x + threadIdx.x;
        kept[i] = index < size ? key_at(index) : 0;
    }
    BP_UNROLL
    for (int round = 0; round < Kept; ++round) {
        BP_UNROLL
        for (int i = round % 2; i + 1 < Kept; i += 2) {
            const Key lesser = min(kept[i], kept[i + 1]);
            kept[i] = max(kept[i], kept[i + 1]);
            kept[i + 1] = lesser;
        }
    }

    Key winner = ~Key{0};
    Key other = winner;
    for (uint32_t rank = 0; rank < count; ++rank) {
        if (other == winner) {
            other = 0;
            for (uint32_t i = Kept * blockDim.x + threadIdx.x; i < size; i += blockDim.x) {
                const Key key = key_at(i);
                other = key < winner ? max(other, key) : other;
            }
        }
        winner = reduce_block(max(kept[0], other), Highest{});
        const bool has_won = kept[0] == winner;
        BP_UNROLL
        for (int i = 0; i < Kept; ++i) {
            kept[i] = !has_won ? kept[i] : i + 1 < Kept ? kept[(i + 1) % Kept] : 0;
        }
        found(rank, winner);
    }
}

} // namespace backplane::cuda
