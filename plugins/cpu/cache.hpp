// The memory of one layer: keys and values as [page][head] in the layout of CachedHead, the
// rows of LatentRows, or states.
#pragma once

#include <cstring>

#include "backplane/helpers.h"
#include "session.hpp"

namespace backplane::cpu {

class Cache {
public:
    Cache(Session & /*session*/, const bp_cache_info &info)
        : info_(info), memory_(bytes(info), Memory::Use::kSparse) {}

    static uint64_t bytes(const bp_cache_info &info) { return page_bytes(info) * info.page_count; }

    const bp_cache_info &info() const { return info_; }
    uint32_t padded_size() const { return round_up(info_.head_size, kValuePadding); }

    CachedHead head(const bp_step &step, uint32_t sequence, uint32_t index) const {
        return {.page_zero = memory_.data<bp_f16>() + index * head_elements(info_),
                .page_stride = head_elements(info_) * info_.head_count,
                .pages = bp_pages(&step, info_.page_table, sequence),
                .head_size = info_.head_size,
                .padded_size = padded_size(),
                .is_quantized = info_.type == BP_TYPE_Q8_0};
    }

    LatentRows rows(const bp_step &step, uint32_t sequence,
                    uint32_t page_rows = BP_PAGE_TOKENS) const {
        return {.page_zero = memory_.data<bp_f16>(),
                .page_stride = head_elements(info_),
                .pages = bp_pages(&step, info_.page_table, sequence),
                .page_rows = page_rows,
                .size = info_.head_size};
    }

    // Returns the sequence's state, or with `back` the page for that before its last so many
    // tokens.
    float *state(const bp_step &step, uint32_t sequence, uint32_t back = 0) const {
        return reinterpret_cast<float *>(page(bp_pages(&step, info_.page_table, sequence)[back]));
    }

    void copy_page(uint32_t from, uint32_t to) {
        std::memmove(page(to), page(from), page_bytes(info_));
    }

    // Returns what a head takes of a page, in units of 16 bits.
    static size_t head_elements(const bp_cache_info &info) {
        if (info.kind == BP_CACHE_LATENT) {
            return size_t{BP_PAGE_TOKENS} * info.head_size;
        }
        const size_t elements = info.head_size + round_up(info.head_size, kValuePadding);
        const size_t scales = size_t{2} * divide_up(info.head_size, kCacheGroup);
        return info.type == BP_TYPE_Q8_0 ? BP_PAGE_TOKENS / 2 * elements + BP_PAGE_TOKENS * scales
                                         : BP_PAGE_TOKENS * elements;
    }

private:
    static size_t page_bytes(const bp_cache_info &info) {
        return info.head_count * (info.kind == BP_CACHE_STATE
                                      ? sizeof(float) * info.head_size
                                      : sizeof(bp_f16) * head_elements(info));
    }

    std::byte *page(uint32_t index) const { return memory_.data() + index * page_bytes(info_); }

    bp_cache_info info_;
    Memory memory_;
};

} // namespace backplane::cpu
