// A model's forward pass as a graph, before it is placed on devices.
#pragma once

#include <map>
#include <optional>

#include "graph.hpp"
#include "model.hpp"
#include "session.hpp"

namespace backplane {

// The caches that one page table addresses.
struct PageGroup {
    uint32_t kind = BP_CACHE_ATTENTION; // with BP_CACHE_STATE, a sequence has one page
    uint32_t window = 0;                // no token sees this many positions back; 0 for no limit

    bool operator==(const PageGroup &) const = default;
};

// The output ports of a language model. Each has a row for each selected token.
constexpr const char *logits_port = "logits";
constexpr const char *top_k_port = "top_k";
constexpr const char *sample_port = "sample";

// The input ports of a variant that takes images, besides those that the tower's outputs name. Each
// has a row for each token.
constexpr const char *kept_port = "kept";               // 0 in an image, and 1 in text
constexpr const char *given_port = "given";             // takes the place of the embedding
constexpr const char *ahead_port = "ahead";             // how many tokens of its image follow
constexpr const char *coordinates_port = "coordinates"; // for RoPE

// With a draft head, the model has one more output, from which the head goes on. The head takes
// that with the token that follows, and gives the same for its own next step.
constexpr const char *hidden_port = "hidden";
constexpr const char *next_token_port = "next token";       // of a variant that fills its cache
constexpr const char *next_position_port = "next position"; // of a head without a cache

// An input port whose rows the host works out from the text.
struct TokenInput {
    // `recent` ends with the row's token, and has up to `lookback` tokens before that.
    using Fill = std::function<void(std::span<const int32_t> recent, uint32_t position,
                                    std::span<float> row)>;

    std::string port;
    uint32_t lookback = 0;
    Fill fill;
};

enum class AdapterUse { none, all, by_row };

// A form of the forward pass. All forms share their caches, and each step takes the cheapest that
// serves its sequences.
struct Variant {
    bool takes_images = false;
    AdapterUse adapters = AdapterUse::none;
    bool fills_head = false; // whether it also writes the cache of the draft head

    bool operator==(const Variant &) const = default;
};

struct AdapterInputs {
    std::vector<float> scales; // of each adapter, unless a request gives others

    // For each input port that is a mask, how many of its columns belong to each adapter.
    std::map<std::string, std::vector<uint32_t>> masks;
};

// Returns the factor that an adapter's weights hold already. A mask brings the rest.
constexpr float folded_scale(float usual) {
    return usual != 0 ? usual : 1;
}

// Says how a weight was taken from the rows of a tensor, so that an adapter can follow.
struct RowView {
    std::string tensor;
    std::function<Tensor(const Tensor &)> take;
};

// A few layers that guess the model's next tokens. They are the last subgraph, with the model's
// output ports. At a position they take the model's hidden row there, and the token after it.
struct DraftHeadFacts {
    bool has_cache = false;         // or they read the model's, and so stay at its last position
    std::vector<int32_t> token_ids; // of their logits; empty if those are the model's
};

struct ModelGraph {
    Graph graph;                        // without limits or page counts
    std::vector<WeightSource> sources;  // parallel to graph.weights
    std::vector<PageGroup> page_groups; // by bp_cache_info.page_table

    // Placement moves whole layers. The embedding belongs to the first, and the output head counts
    // as one more after the last.
    std::vector<uint32_t> node_layers;
    uint32_t layer_count = 0;
    bool has_head = true; // as all have but the slices of a model that end before it

    // Subgraph 0 serves texts of any length, unless this is above 0. Then texts of up to so many
    // tokens take subgraph 1, and what the one has cached is of no use to the other.
    uint32_t short_context = 0;

    // Those one or two subgraphs are there for each variant, in this order.
    std::vector<Variant> variants = std::vector<Variant>(1);
    std::vector<TokenInput> token_inputs;
    AdapterInputs adapters;
    std::map<uint32_t, RowView> row_views; // by weight
    uint32_t whole_tile_tokens = 0; // the most of a tile that one step must hold whole, if any must

    std::optional<DraftHeadFacts> draft_head;
    bool keeps_history = false; // whether its states have BP_STATE_HISTORY

    uint32_t trained_context = 0;
    bool can_exceed_context = true; // false where positions index a table

    uint32_t movable_layers() const { return layer_count + (has_head ? 1 : 0); }
    uint32_t vocabulary_size() const { return graph.values[graph.output(logits_port)].width; }
};

// `context` is the one that was asked for, or 0 for the model's own.
ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t context = 0);

} // namespace backplane
