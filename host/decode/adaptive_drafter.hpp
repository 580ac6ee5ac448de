// Drafts by prompt lookup or with a draft model or head, whichever promises more for a step, and
// only as far as that pays.
#pragma once

#include "engine.hpp"
#include "guesser.hpp"
#include "prompt_lookup.hpp"
#include "step_budget.hpp"

namespace backplane {

class AdaptiveDrafter final : public Drafter {
public:
    // Uses the ways of drafting that the engine has.
    AdaptiveDrafter(const Engine &engine, StepClock clock);

    bool plan(std::span<const Draft> drafts) override;
    void write(std::span<Draft> drafts) override;
    void record_hidden(uint64_t request, size_t position, std::span<const float> row) override;
    void record_step(size_t answers, size_t drafted, double seconds) override;
    void forget(uint64_t request, const PrefixKey &text) override;

private:
    DraftPlan plan_model(std::span<const Draft> drafts, uint32_t written,
                         std::vector<DraftChances> &chances) const;
    void write_with_model(std::span<Draft> drafts);

    StepClock clock_;
    DraftCosts costs_;
    std::optional<PromptLookup> lookup_;
    std::unique_ptr<Guesser> model_;                         // or a head
    std::array<UsualTime, max_drafted_answers> model_steps_; // by the number of answers, from 1 on

    // These describe the step that was planned last.
    std::vector<DraftChances> lookup_chances_;
    bool pays_ = false;
    uint32_t lookup_depth_ = 0; // 0 if it is the model that drafts
    double writing_seconds_ = 0;
};

} // namespace backplane
