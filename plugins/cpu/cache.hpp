// The keys and values of one layer, as [page][head] in the layout of CachedHead.
#pragma once

#include <cstring>

#include "backplane/helpers.h"
#include "session.hpp"

namespace backplane::cpu {

class Cache {
public:
    Cache(Session & /*session*/, const bp_cache_info &info)
        : info_(info), memory_(bytes(info), Memory::Use::kSparse) {}

    static uint64_t bytes(const bp_cache_info &info) {
        return sizeof(bp_f16) * head_elements(info) * info.head_count * info.page_count;
    }

    const bp_cache_info &info() const { return info_; }
    uint32_t padded_size() const { return round_up(info_.head_size, kValuePadding); }

    CachedHead head(const bp_step &step, uint32_t sequence, uint32_t index) const {
        return {.page_zero = memory_.data<bp_f16>() + index * head_elements(info_),
                .page_stride = page_elements(),
                .pages = bp_pages(&step, info_.page_table, sequence),
                .head_size = info_.head_size,
                .padded_size = padded_size()};
    }

    void copy_page(uint32_t from, uint32_t to) {
        auto *pages = memory_.data<bp_f16>();
        std::memmove(pages + to * page_elements(), pages + from * page_elements(),
                     sizeof(bp_f16) * page_elements());
    }

private:
    static size_t head_elements(const bp_cache_info &info) {
        return size_t{BP_PAGE_TOKENS} * (info.head_size + round_up(info.head_size, kValuePadding));
    }

    size_t page_elements() const { return head_elements(info_) * info_.head_count; }

    bp_cache_info info_;
    Memory memory_;
};

} // namespace backplane::cpu
