// The keys and values of one layer, or its states. The kernels that use them have their layouts.
#pragma once

#include <bit>

#include "attention_arguments.hpp"
#include "session.hpp"

namespace backplane::cuda {

class Cache {
public:
    static constexpr uint32_t kLargestHead = 512;

    Cache(Session &session, const bp_cache_info &info) : session_(session), info_(info) {
        const Context::Scope scope(session.context());
        memory_ = session.allocate_zeros(bytes(info));
    }

    ~Cache() { session_.drain(); }
    Cache(const Cache &) = delete;
    Cache &operator=(const Cache &) = delete;

    // The kernels come in four sizes.
    static uint32_t padded_size(const bp_cache_info &info) {
        return std::max(64U, std::bit_ceil(info.head_size));
    }

    static uint64_t bytes(const bp_cache_info &info) { return page_bytes(info) * info.page_count; }

    const bp_cache_info &info() const { return info_; }
    uint16_t *pages() const { return memory_.pointer<uint16_t>(); }

    States states(const bp_node &node) const {
        return {memory_.pointer<float>(), info_.head_count * info_.head_size, info_.page_table,
                (node.flags & BP_STATE_HISTORY) != 0};
    }

    void copy_page(uint32_t from, uint32_t to) {
        const Context::Scope scope(session_.context());
        const size_t size = page_bytes(info_);
        check(session_.driver().cuMemcpyDtoDAsync(memory_.address(to * size),
                                                  memory_.address(from * size), size,
                                                  session_.stream()),
              "copy a page of the cache");
    }

private:
    static size_t page_bytes(const bp_cache_info &info) {
        if (info.kind == BP_CACHE_STATE) {
            return sizeof(float) * info.head_count * info.head_size;
        }
        if (info.kind == BP_CACHE_LATENT) {
            return sizeof(uint16_t) * BP_PAGE_TOKENS * info.head_size;
        }
        return sizeof(uint16_t) * cached_head_halves(padded_size(info), info.type == BP_TYPE_Q8_0) *
               info.head_count;
    }

    Session &session_;
    bp_cache_info info_;
    DeviceMemory memory_;
};

} // namespace backplane::cuda
