// Flash attention, a page at a time: scores, a running softmax, then the weighted values. All the
// queries that share a cached head go through each page together.
#include <cmath>

#include "cache_pages.hpp"
#include "functions.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Finite, so that a query which has seen nothing yet subtracts it without making a NaN.
constexpr float kBelowAnyScore = -1e30f;

// Hides the slots of the page at `page_begin` that a token at `position` does not see.
void mask(float *scores, uint32_t page_begin, uint32_t position, uint32_t window) {
    const auto slot_of = [&](uint32_t at) {
        return std::min(kPage, at - std::min(at, page_begin));
    };
    const uint32_t oldest = window != 0 && position >= window ? position + 1 - window : 0;
    for (uint32_t slot = 0; slot < slot_of(oldest); ++slot) {
        scores[slot] = -INFINITY;
    }
    for (uint32_t slot = slot_of(position + 1); slot < kPage; ++slot) {
        scores[slot] = -INFINITY;
    }
}

// Turns one query's scores into weights, and rescales what it has summed if the highest has risen.
void update_softmax(const AttentionBlock &block, size_t query, float *scores) {
    Floats highest_lanes = splat(block.highest[query]);
    for (uint32_t slot = 0; slot < kPage; slot += kLanes) {
        highest_lanes = maximum(highest_lanes, load(scores + slot));
    }
    const float highest = highest_lane(highest_lanes);
    if (highest > block.highest[query]) {
        const Floats shrink = exponential(splat(block.highest[query] - highest));
        float *weighted = block.weighted + query * block.head.padded_size;
        for (uint32_t i = 0; i < block.head.padded_size; i += kLanes) {
            store(weighted + i, load(weighted + i) * shrink);
        }
        block.total[query] *= shrink[0];
        block.highest[query] = highest;
    }

    Floats total{};
    for (uint32_t slot = 0; slot < kPage; slot += kLanes) {
        const Floats weights = exponential(load(scores + slot) - splat(highest));
        store(scores + slot, weights);
        total += weights;
    }
    block.total[query] += sum_of_lanes(total);
}

void weigh_page(const AttentionBlock &block, uint32_t page_begin, float *scores) {
    size_t query = 0;
    for (uint32_t token = 0; token < block.tokens; ++token) {
        for (uint32_t head = 0; head < block.heads_per_token; ++head, ++query, scores += kPage) {
            if (block.soft_cap != 0) {
                for (uint32_t slot = 0; slot < kPage; slot += kLanes) {
                    store(scores + slot, soft_cap(load(scores + slot), block.soft_cap));
                }
            }
            mask(scores, page_begin, block.first_position + token, block.window);
            update_softmax(block, query, scores);
        }
    }
}

template <class Page>
void attend_pages(const AttentionBlock &block) {
    const uint32_t queries = block.tokens * block.heads_per_token;
    float *scores = block.scratch;
    float *widened = scores + size_t{queries} * kPage;
    for (uint32_t begin = block.begin; begin < block.end; begin += kPage) {
        const Page page(block.head, begin);
        const Page next(block.head, std::min(begin + kPage, block.end - 1));
        std::memset(scores, 0, sizeof(float) * queries * kPage);
        page.add_scores(block.queries, queries, scores, widened);
        weigh_page(block, begin, scores);
        page.add_values(scores, queries, std::min(kPage, block.end - begin), block.weighted, next,
                        widened);
    }
}

} // namespace

void store_key_value(const CachedHead &head, uint32_t position, const float *key,
                     const float *value) {
    if (head.is_quantized) {
        QuantizedPage(head, position).put(position % kPage, key, value);
    } else {
        HalfPage(head, position).put(position % kPage, key, value);
    }
}

void attend(const AttentionBlock &block) {
    const CachedHead &head = block.head;
    const uint32_t queries = block.tokens * block.heads_per_token;
    for (uint32_t query = 0; query < queries; ++query) {
        block.highest[query] = kBelowAnyScore;
        block.total[query] = 0;
    }
    std::memset(block.weighted, 0, sizeof(float) * queries * head.padded_size);

    if (head.is_quantized) {
        attend_pages<QuantizedPage>(block);
    } else {
        attend_pages<HalfPage>(block);
    }
}

} // namespace backplane::cpu::BP_CPU_VARIANT
