// Has a model's head draft in every step, whatever that costs.
#pragma once

#include "draft_head.hpp"

namespace backplane::test {

class SteadyDrafter final : public Drafter {
public:
    using Watch = std::function<void(const Draft &draft)>;

    // No text gets a draft before it has `first_length` tokens.
    SteadyDrafter(const Engine &engine, uint32_t depth, size_t first_length = 0, Watch watch = {})
        : head_(engine), depth_(depth), first_length_(first_length), watch_(std::move(watch)) {}

    bool plan(std::span<const Draft> drafts) override {
        for (const Draft &draft : drafts) {
            head_.begin(draft);
        }
        return is_due(drafts) || head_.is_behind();
    }

    void write(std::span<Draft> drafts) override {
        if (!is_due(drafts)) {
            head_.catch_up(drafts);
            return;
        }
        for (uint32_t token = 0; token < depth_; ++token) {
            head_.extend(drafts);
        }
        if (watch_) {
            std::ranges::for_each(drafts, watch_);
        }
    }

    void record_hidden(uint64_t request, size_t position, std::span<const float> row) override {
        head_.record_hidden(request, position, row);
    }

    void forget(uint64_t request, const PrefixKey &text) override { head_.forget(request, text); }

private:
    bool is_due(std::span<const Draft> drafts) const {
        return drafts[0].text.tokens.size() >= first_length_;
    }

    DraftHead head_;
    uint32_t depth_;
    size_t first_length_;
    Watch watch_;
};

} // namespace backplane::test
