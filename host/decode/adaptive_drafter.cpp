#include "adaptive_drafter.hpp"

#include <utility>

#include "draft_head.hpp"
#include "draft_model.hpp"

namespace backplane {
namespace {

// A smaller gain is within the noise of the clock.
constexpr double min_gain = 1.1;

} // namespace

AdaptiveDrafter::AdaptiveDrafter(const Engine &engine, StepClock clock) : clock_(std::move(clock)) {
    if (engine.looks_up_prompts()) {
        lookup_.emplace();
    }
    if (Engine *const small = engine.draft_engine()) {
        model_ = std::make_unique<DraftModel>(*small, engine.vocabulary_size());
    } else if (engine.head()) {
        model_ = std::make_unique<DraftHead>(engine);
    }
}

bool AdaptiveDrafter::plan(std::span<const Draft> drafts) {
    DraftPlan by_lookup;
    if (lookup_) {
        lookup_chances_.clear();
        for (const Draft &draft : drafts) {
            lookup_chances_.push_back(lookup_->chances(draft));
        }
        by_lookup = costs_.best_plan(lookup_chances_);
    }
    DraftPlan by_model;
    if (model_) {
        for (const Draft &draft : drafts) {
            model_->begin(draft);
        }
        std::vector<DraftChances> chances;
        by_model = plan_model(drafts, 0, chances);
    }
    lookup_depth_ = by_lookup.gain >= by_model.gain ? by_lookup.depth : 0;
    pays_ = std::max(by_lookup.gain, by_model.gain) > min_gain;
    return pays_ || (model_ && model_->is_behind());
}

DraftPlan AdaptiveDrafter::plan_model(std::span<const Draft> drafts, uint32_t written,
                                      std::vector<DraftChances> &chances) const {
    chances.clear();
    for (const Draft &draft : drafts) {
        chances.push_back(model_->chances(draft));
    }
    return costs_.best_plan(chances, model_steps_.at(drafts.size() - 1).seconds(), written);
}

void AdaptiveDrafter::write(std::span<Draft> drafts) {
    if (pays_ && lookup_depth_ == 0) {
        write_with_model(drafts);
        return;
    }
    if (model_ && model_->is_behind()) {
        const auto begun = clock_();
        model_->catch_up(drafts);
        writing_seconds_ += seconds_between(begun, clock_());
    }
    for (size_t index = 0; pays_ && index < drafts.size(); ++index) {
        lookup_->write(drafts[index], length_at_depth(lookup_chances_[index], lookup_depth_));
    }
}

// The plan is made again after each token, so a draft goes on where the model is sure, and ends
// where it is not.
void AdaptiveDrafter::write_with_model(std::span<Draft> drafts) {
    std::vector<DraftChances> chances;
    uint32_t written = 0;
    uint32_t depth = 0;
    do {
        const auto begun = clock_();
        const bool is_usual = model_->extend(drafts);
        const double seconds = seconds_between(begun, clock_());
        writing_seconds_ += seconds;
        if (is_usual) {
            model_steps_.at(drafts.size() - 1).add(seconds);
        }
        depth = plan_model(drafts, ++written, chances).depth;
    } while (depth > written);

    for (size_t index = 0; index < drafts.size(); ++index) {
        drafts[index].tokens.resize(length_at_depth(chances[index], depth));
    }
}

void AdaptiveDrafter::record_hidden(uint64_t request, size_t position, std::span<const float> row) {
    if (model_) {
        model_->record_hidden(request, position, row);
    }
}

void AdaptiveDrafter::record_step(size_t answers, size_t drafted, double seconds) {
    if (model_ && writing_seconds_ == 0) {
        model_->hope();
    }
    costs_.add_step(answers, drafted, std::max(seconds - std::exchange(writing_seconds_, 0), 0.0));
}

void AdaptiveDrafter::forget(uint64_t request, const PrefixKey &text) {
    if (lookup_) {
        lookup_->forget(request);
    }
    if (model_) {
        model_->forget(request, text);
    }
}

} // namespace backplane
