// Which cache pages each sequence holds. It never sees a tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <span>
#include <vector>

namespace backplane {

// Pages are dealt as sequences grow, the lowest first, so that memory is touched only when used.
class Sequences {
public:
    Sequences(uint32_t count, uint32_t context) : context_(context), sequences_(count) {}

    uint32_t length(uint32_t sequence) const { return sequences_.at(sequence).length; }
    std::span<const uint32_t> pages(uint32_t sequence) const {
        return sequences_.at(sequence).pages;
    }

    // Throws if that many more tokens would outgrow the context.
    void require_room(uint32_t sequence, size_t token_count) const;

    // To at most the context.
    void resize(uint32_t sequence, size_t length);

private:
    struct Sequence {
        uint32_t length = 0;
        std::vector<uint32_t> pages;
    };

    uint32_t take_page();

    uint32_t context_;
    std::vector<Sequence> sequences_;
    uint32_t pages_dealt_ = 0;
    std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> returned_pages_;
};

} // namespace backplane
