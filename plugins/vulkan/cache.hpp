// The keys and values of one layer, or its states. The shaders that use them have their layouts.
#pragma once

#include "session.hpp"

namespace backplane::vulkan {

class Cache {
public:
    Cache(Session &session, const bp_cache_info &info)
        : session_(session), info_(info),
          pages_(session.gpu(), bytes(info), Buffer::Place::kDevice) {}
    ~Cache() { session_.gpu().drain(); }
    Cache(const Cache &) = delete;
    Cache &operator=(const Cache &) = delete;

    static uint64_t bytes(const bp_cache_info &info) { return page_bytes(info) * info.page_count; }

    const bp_cache_info &info() const { return info_; }
    VkDeviceAddress address() const { return pages_.address(); }

    void copy_page(uint32_t from, uint32_t to) {
        const size_t size = page_bytes(info_);
        Flight &flight = session_.errand();
        flight.begin();
        flight.copy(pages_, from * size, pages_, to * size, from != to ? size : 0);
        flight.submit();
    }

private:
    static size_t page_bytes(const bp_cache_info &info) {
        if (info.kind == BP_CACHE_STATE) {
            return sizeof(float) * info.head_size * info.head_count;
        }
        const size_t elements = round_up(info.head_size, 8U);
        if (info.kind == BP_CACHE_LATENT) {
            return sizeof(bp_f16) * elements * BP_PAGE_TOKENS;
        }
        const size_t key_bytes = info.type == BP_TYPE_Q8_0
                                     ? elements + sizeof(float) * divide_up(info.head_size, 32U)
                                     : sizeof(bp_f16) * elements;
        return 2 * key_bytes * BP_PAGE_TOKENS * info.head_count;
    }

    Session &session_;
    bp_cache_info info_;
    Buffer pages_;
};

} // namespace backplane::vulkan
