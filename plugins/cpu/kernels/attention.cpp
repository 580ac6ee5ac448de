// Flash attention, a page at a time: scores, a running softmax, then the weighted values. All the
// queries that share a cached head go through each page together.
#include <cmath>

#include "cache_pages.hpp"
#include "functions.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Hides the slots of the page at `page_begin` that a token at `position` does not see.
void mask(float *scores, uint32_t page_begin, uint32_t position, uint32_t ahead, uint32_t window) {
    const auto slot_of = [&](uint32_t at) {
        return std::min(kPage, at - std::min(at, page_begin));
    };
    const uint32_t oldest = window != 0 && position >= window ? position + 1 - window : 0;
    for (uint32_t slot = 0; slot < slot_of(oldest); ++slot) {
        scores[slot] = -INFINITY;
    }
    for (uint32_t slot = slot_of(position + ahead + 1); slot < kPage; ++slot) {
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
        const uint32_t ahead = block.ahead ? static_cast<uint32_t>(block.ahead[token]) : 0;
        for (uint32_t head = 0; head < block.heads_per_token; ++head, ++query, scores += kPage) {
            if (block.soft_cap != 0) {
                for (uint32_t slot = 0; slot < kPage; slot += kLanes) {
                    store(scores + slot, soft_cap(load(scores + slot), block.soft_cap));
                }
            }
            mask(scores, page_begin, block.first_position + token, ahead, block.window);
            update_softmax(block, query, scores);
        }
    }
}

// Returns a page that holds the chosen blocks from position `begin` on, as ChosenBlocks counts
// them.
template <class Page>
Page gather_page(const AttentionBlock &block, uint32_t begin) {
    static constexpr uint32_t kOnlyPage = 0;
    const ChosenBlocks &chosen = block.chosen;
    CachedHead room = block.head;
    room.page_zero = chosen.page;
    room.pages = &kOnlyPage;
    const Page page(room, 0);
    for (uint32_t slot = 0; slot < std::min(kPage, block.end - begin); slot += chosen.size) {
        const uint32_t place = (begin + slot) / chosen.size;
        const uint32_t number =
            place < chosen.count ? static_cast<uint32_t>(chosen.numbers[place]) : chosen.unfinished;
        const uint32_t position = number * chosen.size;
        page.copy_slots(slot, Page(block.head, position), position % kPage, chosen.size);
    }
    return page;
}

template <class Page>
void attend_pages(const AttentionBlock &block) {
    const uint32_t queries = block.tokens * block.heads_per_token;
    float *scores = block.scratch;
    float *widened = scores + size_t{queries} * kPage;
    for (uint32_t begin = block.begin; begin < block.end; begin += kPage) {
        const bool gathers = block.chosen.numbers != nullptr;
        const Page page = gathers ? gather_page<Page>(block, begin) : Page(block.head, begin);
        const Page next = gathers ? page : Page(block.head, std::min(begin + kPage, block.end - 1));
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
