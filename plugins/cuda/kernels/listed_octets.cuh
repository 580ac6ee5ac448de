// What a token of sparse attention reads of the cache. Eight slots are the least that can be read
// of the values, so its context is a list of such octets: those of each chosen block, and then
// those of its unfinished one. Blocks that share an octet list it once each.
#pragma once

#include "cache.cuh"

namespace backplane::cuda {

// An octet of the cache, and which of its slots are seen.
struct ListedOctet {
    uint32_t word;

    BP_DEVICE uint32_t page() const { return word >> 11; }
    BP_DEVICE uint32_t in_page() const { return word >> 8 & 7; }
    BP_DEVICE bool shows(uint32_t slot) const { return (word >> slot & 1) != 0; }
};

class OctetList {
public:
    // While all blocks are chosen, the context is one unfinished block.
    BP_DEVICE OctetList(const AttentionArguments &args, uint32_t token)
        : args_(args), blocks_(args.lists + size_t{token} * args.list_length),
          end_(args.step.positions[token] + 1), block_octets_(divide_up(args.block_size, 8)) {
        if (const uint32_t complete = end_ / args.block_size; complete > args.list_length) {
            chosen_octets_ = args.list_length * block_octets_;
            unfinished_ = complete * args.block_size;
        }
    }

    BP_DEVICE uint32_t size() const { return chosen_octets_ + divide_up(end_ - unfinished_, 8); }

    // Past the end of the list, and for a block that cannot be chosen, it shows no slot.
    BP_DEVICE ListedOctet at(uint32_t index, const CachedHead &cached) const {
        uint32_t first = unfinished_ + 8 * (index - chosen_octets_);
        uint32_t count = 8;
        if (index < chosen_octets_) {
            const float begin = blocks_[index / block_octets_] * args_.block_size;
            first = begin >= 0 && begin < unfinished_
                        ? static_cast<uint32_t>(begin) + 8 * (index % block_octets_)
                        : end_;
            count = min(count, args_.block_size);
        }
        const uint32_t slots =
            first < end_ ? ((1U << min(count, end_ - first)) - 1) << first % 8 : 0;
        first = min(first, end_ - 1);
        const auto page = static_cast<uint32_t>(cached.page_number(first));
        return {page << 11 | first % kPage / 8 << 8 | (slots & 0xff)};
    }

private:
    const AttentionArguments &args_;
    const float *blocks_;
    uint32_t end_;
    uint32_t block_octets_;
    uint32_t chosen_octets_ = 0;
    uint32_t unfinished_ = 0; // the first position of that block
};

} // namespace backplane::cuda
