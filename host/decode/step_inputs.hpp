// Chooses the variant of a model's graph that a step needs, and fills that variant's input ports.
#pragma once

#include <map>
#include <memory>

#include "model_graph.hpp"
#include "pixels.hpp"
#include "sequences.hpp"

namespace backplane {

// What a tower has made of a tile: a row for each token, by the name of the port that takes it.
using TileRows = std::map<std::string, std::vector<float>>;

struct PlacedTile {
    size_t position = 0; // of its first token
    ImageTile tile;
    std::shared_ptr<const TileRows> rows; // needed while a step has any of its tokens

    size_t end() const { return position + tile.tokens.area(); }
    bool overlaps(size_t first, size_t count) const {
        return position < first + count && first < end();
    }
};

// What decides the results of a sequence besides its tokens.
struct Conditions {
    std::vector<float> adapter_scales; // one for each adapter, or none for the model's defaults
    std::vector<PlacedTile> tiles;     // by position
};

// A sequence's share of a step.
struct StepRun {
    uint32_t sequence;
    uint32_t first; // position
    std::span<const int32_t> tokens;
    const Conditions &conditions;
    std::optional<int32_t> next_token; // see Feed
};

class StepInputs {
public:
    explicit StepInputs(const ModelGraph &model);

    // Returns whether the host works rows out from tokens, which it must then know beforehand.
    bool reads_tokens() const { return !token_inputs_.empty(); }

    const std::vector<float> &adapter_scales() const { return adapters_.scales; }

    // Returns the place in ModelGraph::variants of the cheapest one that can compute these runs.
    uint32_t variant_for(std::span<const StepRun> runs) const;

    // Allocates what `fill` needs.
    void reserve(const Subgraph &ports, size_t token_count, const Sequences &sequences);

    // The sequences have grown by the runs, and `copies` is what that took. Returns a matrix for
    // each port, which is valid until the next call.
    const float *const *fill(const Subgraph &ports, std::span<const StepRun> runs,
                             const Sequences &sequences, std::span<const PageCopy> copies);

private:
    float mask_for(const StepRun &run, size_t adapter) const;
    void remember(std::span<const StepRun> runs, const Sequences &sequences,
                  std::span<const PageCopy> copies);
    size_t history_slot(const Sequences &sequences, uint32_t sequence, size_t position) const;
    void fill_run(const std::string &port, const StepRun &run, const Sequences &sequences,
                  std::span<float> rows) const;

    std::vector<bp_value> values_;
    std::vector<Variant> variants_;
    std::vector<TokenInput> token_inputs_;
    AdapterInputs adapters_;
    bool has_coordinates_ = false;

    // Earlier tokens lie in pages like the keys of one page group, so they follow its sharing.
    size_t history_group_ = 0;
    std::vector<int32_t> history_;

    std::vector<std::vector<float>> matrices_; // by port
    std::vector<const float *> pointers_;
};

} // namespace backplane
