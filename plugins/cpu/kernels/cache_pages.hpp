// One head's part of a page of the cache, in either type. CachedHead has the layouts.
//
// `widened` is room for the keys or the values as f32. While a page multiplies by its keys it asks
// for its values, and then for the keys of the next page.
#pragma once

#include <bit>
#include <cmath>

#include "../kernels.hpp"
#include "float_gemm.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

constexpr uint32_t kPage = BP_PAGE_TOKENS;

// Copies `count` slots, a power of two, of each of `rows` rows that have an element for each slot.
template <class Element>
void copy_columns(Element *to, const Element *from, size_t rows, uint32_t count) {
    unrolled<std::bit_width(kPage)>([&](auto power) BP_INLINE {
        if (count == 1U << power) {
            for (size_t row = 0; row < rows; ++row) {
                std::memcpy(to + row * kPage, from + row * kPage, sizeof(Element) << power);
            }
        }
    });
}

template <class Element>
struct PageOf {
    PageOf(const CachedHead &head, uint32_t position)
        : size(head.head_size), padded_size(head.padded_size),
          keys(reinterpret_cast<Element *>(head.page_zero +
                                           head.pages[position / kPage] * head.page_stride)),
          values(keys + size_t{size} * kPage) {}

    static ptrdiff_t bytes_between(const Element *from, const Element *to) {
        return (to - from) * static_cast<ptrdiff_t>(sizeof(Element));
    }

    void copy_elements(size_t slot, const PageOf &from, size_t from_slot, uint32_t count) const {
        copy_columns(keys + slot, from.keys + from_slot, size, count);
        std::memcpy(values + slot * padded_size, from.values + from_slot * padded_size,
                    sizeof(Element) * count * padded_size);
    }

    uint32_t size;
    uint32_t padded_size;
    Element *keys;
    Element *values;
};

class HalfPage : PageOf<Half> {
public:
    using PageOf::PageOf;

    void put(size_t slot, const float *key, const float *value) const {
        for_lanes(size, [&](Lanes lanes) BP_INLINE {
            Half halves[kLanes];
            store(halves, lanes.read(key));
            for (size_t i = 0; i < lanes.count; ++i) {
                keys[(lanes.first + i) * kPage + slot] = halves[i];
            }
            store(values + slot * padded_size + lanes.first, lanes.read(value));
        });
    }

    void copy_slots(size_t slot, const HalfPage &from, size_t from_slot, uint32_t count) const {
        copy_elements(slot, from, from_slot, count);
    }

    void add_scores(const float *queries, uint32_t count, float *scores, float *widened) const {
        add_gemm(Gemm<Half>{queries, size, keys, scores, count, size, kPage,
                            bytes_between(keys, values)},
                 widened);
    }

    void add_values(const float *weights, uint32_t count, uint32_t slots, float *weighted,
                    const HalfPage &next, float *widened) const {
        add_gemm(Gemm<Half>{weights, kPage, values, weighted, count, slots, padded_size,
                            bytes_between(values, next.keys)},
                 widened);
    }
};

// It widens 32 rows at a time, which stay in the L1 cache until they are multiplied.
class QuantizedPage : PageOf<int8_t> {
public:
    using PageOf::PageOf;

    void put(size_t slot, const float *key, const float *value) const {
        for (uint32_t first = 0; first < size; first += kCacheGroup) {
            const uint32_t count = std::min(kCacheGroup, size - first);
            key_scales(first)[slot] =
                quantize(key + first, count, keys + size_t{first} * kPage + slot, kPage);
            value_scales(first)[slot] =
                quantize(value + first, count, values + slot * padded_size + first, 1);
        }
    }

    void copy_slots(size_t slot, const QuantizedPage &from, size_t from_slot,
                    uint32_t count) const {
        copy_elements(slot, from, from_slot, count);
        const size_t groups = (size + kCacheGroup - 1) / kCacheGroup;
        copy_columns(key_scales(0) + slot, from.key_scales(0) + from_slot, 2 * groups, count);
    }

    void add_scores(const float *queries, uint32_t count, float *scores, float *widened) const {
        for (uint32_t first = 0; first < size; first += kCacheGroup) {
            const uint32_t depth = std::min(kCacheGroup, size - first);
            Floats scales[kPage / kLanes];
            unrolled<kPage / kLanes>(
                [&](auto i) BP_INLINE { scales[i] = load(key_scales(first) + i * kLanes); });
            for (size_t element = 0; element < depth; ++element) {
                const int8_t *row = keys + (first + element) * kPage;
                prefetch(row, bytes_between(keys, values));
                unrolled<kPage / kLanes>([&](auto i) BP_INLINE {
                    store(widened + element * kPage + i * kLanes,
                          load(row + i * kLanes) * scales[i]);
                });
            }
            add_gemm(Gemm<float>{queries + first, size, widened, scores, count, depth, kPage, 0});
        }
    }

    void add_values(const float *weights, uint32_t count, uint32_t slots, float *weighted,
                    const QuantizedPage &next, float *widened) const {
        constexpr uint32_t kSlots = 32;
        for (uint32_t first_slot = 0; first_slot < slots; first_slot += kSlots) {
            const uint32_t depth = std::min(kSlots, slots - first_slot);
            for (uint32_t first = 0; first < padded_size; first += kCacheGroup) {
                float scales[kSlots];
                unrolled<kSlots / kLanes>([&](auto i) BP_INLINE {
                    store(scales + i * kLanes, load(value_scales(first) + first_slot + i * kLanes));
                });
                prefetch(next.key_scales(first), sizeof(Half) * first_slot);
                prefetch(next.value_scales(first), sizeof(Half) * first_slot);
                const uint32_t width = std::min(kCacheGroup, padded_size - first);
                for (size_t slot = 0; slot < depth; ++slot) {
                    const int8_t *from = values + (first_slot + slot) * padded_size + first;
                    prefetch(from, bytes_between(values, next.keys));
                    for (uint32_t i = 0; i < width; i += kLanes) {
                        store(widened + slot * padded_size + first + i,
                              load(from + i) * splat(scales[slot]));
                    }
                }
            }
            add_gemm(Gemm<float>{weights + first_slot, kPage, widened, weighted, count, depth,
                                 padded_size, 0});
        }
    }

private:
    // Returns the scale. Whatever `from` holds, it is finite, so that a weight of 0 hides the slot.
    static Half quantize(const float *from, size_t count, int8_t *to, size_t stride) {
        float highest = 0;
        for (size_t i = 0; i < count; ++i) {
            highest = std::max(highest, std::abs(from[i]));
        }
        const bp_f16 scale = bp_f32_to_f16(std::min(highest / 127, 65504.0f));
        const float inverse = scale != 0 ? 1 / bp_f16_to_f32(scale) : 0;
        for (size_t i = 0; i < count; ++i) {
            const float quant = std::min(127.0f, std::max(-127.0f, from[i] * inverse));
            to[i * stride] = static_cast<int8_t>(quant + std::copysign(0.5f, quant));
        }
        return Half{scale};
    }

    // Of the group that begins at element `first`.
    Half *key_scales(size_t first) const {
        return reinterpret_cast<Half *>(values + size_t{padded_size} * kPage) +
               first / kCacheGroup * kPage;
    }
    Half *value_scales(size_t first) const { return key_scales(size + kCacheGroup - 1 + first); }
};

} // namespace backplane::cpu::BP_CPU_VARIANT
