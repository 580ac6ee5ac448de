// The cache, and what both attention kernels share.
//
// It is [page][head], and each of those has keys and then values as the tensor cores' right
// operand, in 8x8 matrices:
//
//     keys     [slot / 8][element / 8][slot % 8][element % 8]
//     values   [element / 8][slot / 8][element % 8][slot % 8]
//
// The keys of a head of several parts (see part_size) lie so for each part in turn.
// Heads are padded with zeros. Slots that hold nothing yet are finite, so a weight of 0 hides them.
#pragma once

#include "operand.cuh"

namespace backplane::cuda {

constexpr uint32_t kPage = BP_PAGE_TOKENS;

// Scores are kept in units of log2, which makes each exponential one instruction.
constexpr float kLog2E = 1.44269504f;

// Finite, so that a query which has seen nothing yet subtracts it without making a NaN.
constexpr float kBelowAnyScore = -1e30f;

BP_DEVICE float two_to(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// One head of the sequence that a token belongs to.
class CachedHead {
public:
    BP_DEVICE CachedHead(const AttentionArguments &args, uint32_t token, uint32_t head)
        : page_zero_(args.cache + head * 2 * kPage * args.padded_size),
          page_stride_(args.head_count * 2 * kPage * args.padded_size),
          pages_(args.step.page_tables +
                 (args.page_table * args.step.sequence_count + args.step.sequences[token]) *
                     *args.step.page_stride) {}

    // The values follow after kPage * padded_size elements.
    BP_DEVICE uint16_t *keys(uint32_t position) const {
        return page_zero_ + size_t{pages_[position / kPage]} * page_stride_;
    }

private:
    uint16_t *page_zero_;
    uint32_t page_stride_;
    const uint32_t *pages_;
};

// `page` is the head's keys at `position`.
BP_DEVICE void store_element(const AttentionArguments &args, uint16_t *page, uint32_t token,
                             uint32_t position, uint32_t head, uint32_t element) {
    const size_t first = (size_t{token} * args.head_count + head) * args.head_size;
    const float key = rotated(args.key_rotation, token, args.keys + first, element);
    const float value = args.values[first + element];
    const uint32_t slot = position % kPage;
    const uint32_t size = part_size(args.padded_size);
    const uint32_t in_part = element & (size - 1);
    page[(element - in_part) * kPage + slot / 8 * 8 * size + in_part / 8 * 64 + slot % 8 * 8 +
         element % 8] = to_half(key);
    page[kPage * args.padded_size + element / 8 * 8 * kPage + slot / 8 * 64 + element % 8 * 8 +
         slot % 8] = to_half(value);
}

// An element of a query, rotated and scaled so that its product with a key is a score.
BP_DEVICE float query_element(const AttentionArguments &args, uint32_t token, uint32_t query_head,
                              uint32_t element) {
    const float *head = args.queries + size_t{token} * args.out.width + query_head * args.head_size;
    return element < args.head_size
               ? clamp_to_half(kLog2E * args.scale *
                               rotated(args.query_rotation, token, head, element))
               : 0;
}

BP_DEVICE float capped(const AttentionArguments &args, float score) {
    const float limit = kLog2E * args.soft_cap;
    return limit * (2 * sigmoid(2 * __fdividef(score, limit)) - 1);
}

BP_DEVICE uint32_t oldest_visible(const AttentionArguments &args, uint32_t position) {
    return args.window != 0 && position >= args.window ? position + 1 - args.window : 0;
}

// What a query's weighted values are multiplied by in the end, with its sink counted.
BP_DEVICE float normalizer(const AttentionArguments &args, uint32_t query_head, float highest,
                           float total) {
    return 1 / (args.sinks ? total + two_to(kLog2E * args.sinks[query_head] - highest) : total);
}

} // namespace backplane::cuda
