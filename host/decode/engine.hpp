// A model on its devices, with the sequences that it is continuing.
#pragma once

#include <functional>
#include <memory>

#include "executor.hpp"
#include "generation.hpp"
#include "head_runner.hpp"
#include "placement.hpp"
#include "prediction.hpp"
#include "sequences.hpp"
#include "step_inputs.hpp"
#include "tower_runner.hpp"

namespace backplane {

// How much of a row the host gets besides the sampled token: no more, the ranked tokens, or those
// and all the logits. Where the device does not sample, every row is ranked.
enum class Logits { best_only, ranked, all };

// Tokens to append to one sequence.
struct Feed {
    uint32_t sequence = 0;
    std::span<const int32_t> tokens;
    uint32_t predictions = 1; // after how many of the last tokens one is wanted

    // The feeds before this one get as much too, so those that want the most should come first.
    Logits logits = Logits::best_only;

    const Conditions *conditions = nullptr; // of the whole sequence; null for plain text

    bool has_draft = false;    // whether all tokens but the first may be taken back
    bool wants_hidden = false; // see Prediction::hidden

    // With this, the step also writes the cache of the draft head. If the token after these is not
    // known, any will do, and the head must then take the last position again.
    std::optional<int32_t> next_token;

    Growth growth() const { return {sequence, tokens.size(), has_draft}; }
};

constexpr bp_sampling greedy_sampling{.top_p = 1};

class Engine {
public:
    // `devices` is as choose_devices gives it. The model must outlive the engine.
    Engine(const Model &model, const std::vector<Device> &devices, EngineOptions options);

    using ExecutorMaker = std::function<std::unique_ptr<Executor>(const ModelGraph &model)>;
    Engine(const ModelGraph &model, const ExecutorMaker &make_executor);

    uint32_t context() const { return capacity_.context; }
    uint32_t batch() const { return capacity_.limits.max_tokens; }
    uint32_t max_sequences() const { return capacity_.limits.max_sequences; }
    uint32_t max_predictions() const { return capacity_.limits.max_selected; }
    uint32_t stage_count() const { return capacity_.stages; }
    uint32_t ranked_count() const { return top_k_width_ / 2; }
    uint32_t vocabulary_size() const { return vocabulary_size_; }

    // Returns how many drafted tokens each of so many answers may have in a step.
    uint32_t max_draft_length(size_t answers) const;

    // A recurrent state can do so only where its device keeps a history of it.
    bool can_take_drafts_back() const {
        return !sequences_.has_state() || capacity_.history_pages != 0;
    }

    // These are the ways in which a scheduler drafts. The head and the draft engine may be null.
    bool looks_up_prompts() const { return looks_up_prompts_; }
    HeadRunner *head() const { return head_.get(); }
    Engine *draft_engine() const { return draft_engine_.get(); }
    void set_draft_engine(std::unique_ptr<Engine> engine) { draft_engine_ = std::move(engine); }

    // The length of a whole text decides which subgraph computes it, as ModelGraph describes. A
    // sequence must take all its steps in one subgraph, of which the engine picks the variant.
    uint32_t subgraph_count() const { return short_context_ != 0 ? 2 : 1; }
    uint32_t subgraph_for(size_t length) const { return length <= short_context_ ? 1 : 0; }
    uint32_t max_length(uint32_t subgraph) const {
        return subgraph == 0 ? context() : short_context_;
    }

    // Returns the model's tower for images, or null. No step may be in flight while it encodes.
    TowerRunner *tower() const { return tower_.get(); }

    // Returns whether a step must hold all of a tile's tokens that it does not follow.
    bool needs_whole_tiles() const { return needs_whole_tiles_; }

    // Returns the scale of each adapter, unless a sequence has others.
    const std::vector<float> &adapter_scales() const { return inputs_.adapter_scales(); }

    // Returns the ids of the devices that run any node.
    std::vector<std::string> device_ids() const { return executor_->device_ids(); }

    // Returns one line with the devices, their layers and the context.
    std::string summary() const;

    // Tells `profile` of all later steps. None may be in flight.
    ExpertCounts expert_counts() const { return executor_->expert_counts(); }
    void start_profile(Profile &profile) { executor_->start_profile(profile); }

    // Throws std::invalid_argument, in words for the user, unless a sequence can hold the prompt.
    // Any thread may call it.
    void check_prompt(const Prompt &prompt) const;

    // Returns false while memory that this model's cache was counting on is held by another model.
    bool can_touch_new_pages() const { return executor_->can_touch_new_pages(); }

    // Sequences grow by `submit` alone.
    Sequences &sequences() { return sequences_; }
    uint32_t length(uint32_t sequence) const { return sequences_.length(sequence); }
    uint32_t truncate(uint32_t sequence, uint32_t length) {
        return sequences_.truncate(sequence, length);
    }

    // Returns whether the device samples. If not, `sample` does nothing.
    bool samples() const { return capacity_.samples; }

    // Begins a step of at most batch() tokens, for different sequences. Two may be in flight, or
    // one for each stage. If the step breaks a limit, or std::bad_alloc is thrown, nothing has
    // changed.
    void start(std::span<const Feed> feeds, uint32_t subgraph = 0);

    // Completes that step with a sampling for each prediction. The step before it may be waited for
    // first, so that the samplings can depend on its tokens.
    void sample(std::span<const bp_sampling> rows);
    void sample_greedily();

    // Starts a step in which every feed gets `logits`, and samples greedily.
    void submit(std::span<const Feed> feeds, Logits logits = Logits::best_only,
                uint32_t subgraph = 0);

    // Returns the predictions of the oldest step, in the order of its feeds. They are valid until
    // the second start after that step's. Throws if one is not a number.
    std::vector<Prediction> wait();

    // Leaves that check to the caller, who may want to end only the sequence that fails it.
    std::vector<Prediction> wait_unchecked();

    // Returns whether it pays to submit BP_PREVIOUS_CHOICE(row) before waiting for the step that
    // chooses. Only then is such a token allowed, and only in a step that `can_follow` that one.
    bool can_run_ahead() const { return capacity_.can_run_ahead && !inputs_.reads_tokens(); }

    // Returns whether these feeds take the same subgraph and variant as the newest step.
    bool can_follow(std::span<const Feed> feeds, uint32_t subgraph) const;

    // Appends any number of tokens, a batch at a time, and predicts the next. No
    // other step may be in flight.
    Prediction prefill(uint32_t sequence, std::span<const int32_t> tokens,
                       Logits logits = Logits::best_only, uint32_t subgraph = 0);

private:
    std::vector<StepRun> runs_of(std::span<const Feed> feeds) const;
    uint32_t variant_subgraph(std::span<const StepRun> runs, uint32_t subgraph) const;
    void check(std::span<const Feed> feeds, uint32_t subgraph) const;
    void check_tokens(std::span<const int32_t> tokens, uint32_t choices) const;
    void require_context(uint32_t sequence, size_t token_count) const;
    void reserve(std::span<const Feed> feeds, uint32_t subgraph, StepResults &results);
    void append(std::span<const Feed> feeds);

    uint32_t vocabulary_size_;
    uint32_t top_k_width_;
    uint32_t sample_width_;
    uint32_t short_context_;
    std::vector<Subgraph> subgraphs_;
    std::vector<StepResults> results_; // before the executor, which writes to them until it ends
    std::unique_ptr<Executor> executor_;
    Capacity capacity_;
    Sequences sequences_;
    StepArrays arrays_;
    std::vector<PageCopy> copies_;
    std::vector<bp_sampling> greedy_; // one for each row that a step can have
    StepInputs inputs_;
    uint32_t max_verified_tokens_ = 1; // of a step with drafts
    bool looks_up_prompts_ = true;
    std::unique_ptr<HeadRunner> head_;
    std::unique_ptr<Engine> draft_engine_;
    std::unique_ptr<TowerRunner> tower_;
    bool needs_whole_tiles_ = false;
    uint64_t submitted_ = 0;
    uint64_t waited_ = 0;
    bool awaits_sampling_ = false; // the newest step does
};

} // namespace backplane
