// The cache, and what both attention kernels share.
//
// It is [page][head], and each of those has keys and then values as the tensor cores' right
// operand, in 8x8 matrices:
//
//     keys     [slot / 8][element / 8][slot % 8][element % 8]
//     values   [element / 8][slot / 8][element % 8][slot % 8]
//
// The keys of a head of several parts (see part_size) lie so for each part in turn.
// Heads are padded with zeros. Values that mean nothing yet are finite, so a weight of 0 hides
// them.
//
// A quantized cache has unsigned bytes in the same order. The f16 scales of the keys and then of
// the values follow, each as [element / 32][slot].
#pragma once

#include <type_traits>

#include "../attention_arguments.hpp"
#include "operand.cuh"

namespace backplane::cuda {

constexpr uint32_t kPage = BP_PAGE_TOKENS;

// Scores are kept in units of log2, which makes each exponential one instruction.
constexpr float kLog2E = 1.44269504f;

// Finite, so that a query which has seen nothing yet subtracts it without making a NaN.
constexpr float kBelowAnyScore = -1e30f;

constexpr float kLargestHalf = 65504;

// Two elements of a query as f16, with NaN for one that f16 cannot hold.
BP_DEVICE uint32_t checked_halves(float low, float high) {
    const half2 pair = __floats2half2_rn(low, high);
    return as_word(__hfma2(pair, __float2half2_rn(0), pair));
}

// One head of the sequence that a token belongs to.
class CachedHead {
public:
    BP_DEVICE CachedHead(const AttentionArguments &args, uint32_t token, uint32_t head)
        : page_zero_(args.cache + head * cached_head_halves(args.padded_size, args.is_quantized)),
          page_stride_(args.head_count * cached_head_halves(args.padded_size, args.is_quantized)),
          pages_(page_table_of(args.step, args.page_table, args.step.sequences[token])) {}

    BP_DEVICE size_t page_number(uint32_t position) const { return pages_[position / kPage]; }

    BP_DEVICE uint16_t *page(uint32_t number) const {
        return page_zero_ + size_t{number} * page_stride_;
    }

    // The values follow after kPage * padded_size elements.
    BP_DEVICE uint16_t *keys(uint32_t position) const { return page(page_number(position)); }

private:
    uint16_t *page_zero_;
    uint32_t page_stride_;
    const uint32_t *pages_;
};

// In the page of a head of `size` elements: the scales of a key's or a value's element, by slot.
BP_DEVICE uint32_t scales_offset(uint32_t size, bool of_values, uint32_t element) {
    return kPage * (size + (of_values ? size / 32 : 0) + element / 32);
}

// Each lane of the warp brings one of the 32 elements that share the scale.
BP_DEVICE void store_quantized(float x, uint8_t *quant, uint16_t *scale) {
    // Rounded down, so that no multiple of it is beyond the range of f16.
    const half step = __float2half_rd(warp_highest(fabsf(x)) / 127);
    const float steps = __half2float(step) > 0 ? x / __half2float(step) : 0;
    *quant = 128 + __float2int_rn(fminf(fmaxf(steps, -127), 127));
    if (lane_index() == 0) {
        *scale = __half_as_ushort(step);
    }
}

// What a head's RMS norm multiplies it by, in two factors.
struct HeadFactors {
    const float *gain = nullptr;
    float inverse = 1;
};

struct CachedElement {
    float key;
    float value;
};

BP_DEVICE CachedElement load_element(const AttentionArguments &args, uint32_t token, uint32_t head,
                                     uint32_t element, HeadFactors of_key = {},
                                     HeadFactors of_value = {}) {
    const size_t first = (size_t{token} * args.head_count + head) * args.head_size;
    const bool is_padding = element >= args.head_size;
    const float key = is_padding ? 0
                                 : ElementRotation(args.key_rotation, token,
                                                   element)(args.keys + first, of_key.gain) *
                                       of_key.inverse;
    const float value = is_padding
                            ? 0
                            : args.values[first + element] *
                                  (of_value.gain ? of_value.gain[element] : 1) * of_value.inverse;

    // What the cache cannot hold spoils the results of every query that sees it, and of no other.
    // So it is marked in the key: a hidden score is replaced, but a hidden value is multiplied by
    // 0.
    const bool fits = fabsf(key) <= kLargestHalf && fabsf(value) <= kLargestHalf;
    return {fits ? key : NAN, fits ? value : 0};
}

// `page` is the head's keys at `position`. A whole warp calls it, for consecutive elements.
BP_DEVICE void store_element(CachedElement both, uint16_t *page, uint32_t position,
                             uint32_t element, uint32_t size, bool is_quantized) {
    const auto [key, value] = both;
    const uint32_t slot = position % kPage;
    const uint32_t in_part = element & (part_size(size) - 1);
    const uint32_t key_at = (element - in_part) * kPage + slot / 8 * 8 * part_size(size) +
                            in_part / 8 * 64 + slot % 8 * 8 + element % 8;
    const uint32_t value_at =
        kPage * size + element / 8 * 8 * kPage + slot / 8 * 64 + element % 8 * 8 + slot % 8;
    if (is_quantized) {
        auto *quants = reinterpret_cast<uint8_t *>(page);
        store_quantized(key, quants + key_at, page + scales_offset(size, false, element) + slot);
        store_quantized(value, quants + value_at, page + scales_offset(size, true, element) + slot);
    } else {
        page[key_at] = to_half(key);
        page[value_at] = to_half(value);
    }
}

// Reads a head's page, one row of an 8x8 matrix at a time, past the L1 cache. A row is named by its
// number in the page; `slot` and `element` are those of its first element. A row is widened to f16
// apart from its load, so that many can be on their way. A page of f16 has no scales.
template <bool IsQuantized>
struct PageReader {
    using Row = std::conditional_t<IsQuantized, uint2, uint4>;

    const uint16_t *page;
    uint32_t size;

    BP_DEVICE Row row(uint32_t number) const {
        return __ldcg(reinterpret_cast<const Row *>(page) + number);
    }

    BP_DEVICE uint32_t key_scale(uint32_t slot, uint32_t element) const {
        return IsQuantized ? __ldcg(page + scales_offset(size, false, element) + slot) : 0;
    }

    BP_DEVICE uint4 value_scales(uint32_t slot, uint32_t element) const {
        const uint16_t *scales = page + scales_offset(size, true, element) + slot;
        return IsQuantized ? __ldcg(reinterpret_cast<const uint4 *>(scales)) : uint4{};
    }
};

BP_DEVICE uint4 widened(uint4 row, uint4 /*scales*/) {
    return row;
}

BP_DEVICE uint4 widened(uint2 quants, uint4 scales) {
    const auto pair = [](uint32_t word, int index, uint32_t scale) {
        return as_word(__hmul2(byte_pair(word, index, 128), as_half2(scale)));
    };
    return {pair(quants.x, 0, scales.x), pair(quants.x, 1, scales.y), pair(quants.y, 0, scales.z),
            pair(quants.y, 1, scales.w)};
}

BP_DEVICE uint4 widened(auto key_row, uint32_t scale) {
    const uint32_t both = 0x10001 * scale;
    return widened(key_row, uint4{both, both, both, both});
}

// An element of a query, rotated and scaled so that its dot product with a key is a score. Heads
// are padded with zeros, and an element that f16 cannot hold becomes NaN.
class QueryElement {
public:
    BP_DEVICE QueryElement(const AttentionArguments &args, uint32_t token, uint32_t element)
        : rotation_(args.query_rotation, token, min(element, args.head_size - 1)),
          scale_(element < args.head_size ? kLog2E * args.scale : 0) {}

    BP_DEVICE float operator()(const float *head, HeadFactors factors = {}) const {
        const float x = rotation_(head, factors.gain) * (scale_ * factors.inverse);
        return fabsf(x) <= kLargestHalf ? x : NAN;
    }

private:
    ElementRotation rotation_;
    float scale_;
};

BP_DEVICE const float *query_head(const AttentionArguments &args, uint32_t token, uint32_t head) {
    return args.queries + size_t{token} * args.out.width + head * args.head_size;
}

BP_DEVICE float capped(const AttentionArguments &args, float score) {
    const float limit = kLog2E * args.soft_cap;
    return limit * (2 * sigmoid(2 * __fdividef(score, limit)) - 1);
}

BP_DEVICE uint32_t oldest_visible(const AttentionArguments &args, uint32_t position) {
    return args.window != 0 && position >= args.window ? position + 1 - args.window : 0;
}

// What a query's weighted values are multiplied by in the end, with its sink counted.
BP_DEVICE float normalizer(const AttentionArguments &args, uint32_t head, float highest,
                           float total) {
    return __fdividef(1, args.sinks ? total + two_to(kLog2E * args.sinks[head] - highest) : total);
}

} // namespace backplane::cuda
