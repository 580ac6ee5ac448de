// A model's own head that drafts. The model's steps fill its cache for prompts. For an answer the
// hidden rows wait here, until the head takes them in its next step.
#pragma once

#include "engine.hpp"
#include "guesser.hpp"

namespace backplane {

class DraftHead final : public Guesser {
public:
    // The engine has a head.
    explicit DraftHead(const Engine &engine);

    bool extend(std::span<Draft> drafts) override;
    void record_hidden(uint64_t request, size_t position, std::span<const float> row) override;
    bool is_behind() const override;
    void catch_up(std::span<const Draft> drafts) override;

private:
    struct Rows {
        size_t end = 0;             // the position after the last that waits
        std::vector<float> waiting; // the model's, at consecutive positions
        std::vector<float> guessed; // the head's own, from its last guess
    };

    bool can_begin(const Draft &draft) const override;
    void release(uint64_t request, const PrefixKey & /*text*/) override { rows_.erase(request); }

    size_t waiting_count(const Rows &rows) const { return rows.waiting.size() / width_; }
    void keep_last(Rows &rows, size_t count) const;
    HeadFeed waiting_feed(const Draft &draft, size_t answers);

    HeadRunner &head_;
    size_t width_;
    uint32_t batch_;
    std::map<uint64_t, Rows> rows_; // by request
};

} // namespace backplane
