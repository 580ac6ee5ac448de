// What an architecture is written with: the operations, and the model's numbers and tensors.
#pragma once

#include <array>
#include <map>

#include "model_graph.hpp"
#include "rotations.hpp"

namespace backplane {

struct AttentionShape {
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
    bool is_local; // with a window, even one that is wider than the context
    AttentionParameters parameters;
};

// Throws std::invalid_argument, with the end of a sentence about the model.
class ModelBuilder : public GraphBuilder {
public:
    // Some of a file's blocks, which then count as layers from 0.
    struct Blocks {
        uint32_t first;
        uint32_t count;
    };

    // By default the layers are all blocks but those that only draft further tokens.
    ModelBuilder(const Model &model, uint32_t context, std::optional<Blocks> blocks = {});
    virtual ~ModelBuilder() = default;

    // `key` is without the architecture's prefix: "block_count" for "llama.block_count". The value
    // is the file's, or else the default of its family in model-loader/gguf/families.cpp.
    template <class T>
    T parameter(std::string_view key) const {
        return keys_.get<T>(prefixed(key));
    }

    // Use this only for keys whose absence means the same in every family, such as "no cap".
    template <class T>
    T parameter(std::string_view key, T fallback) const {
        return keys_.find<T>(prefixed(key)).value_or(fallback);
    }

    // Returns the elements of an array, which must have `count`.
    template <class T>
    std::vector<T> parameters(std::string_view key, size_t count) const {
        std::vector<T> elements = keys_.find_array<T>(prefixed(key)).value_or(std::vector<T>());
        check_length(key, elements.size(), count);
        return elements;
    }

    // Returns the current layer's element of a key, or the key's one value if it is no array.
    uint32_t layer_parameter(std::string_view key) const;

    bool has_parameter(std::string_view key) const { return keys_.contains(prefixed(key)); }

    uint32_t context() const { return context_; } // that was asked for, or else the model's
    uint32_t layer_count() const { return result_.layer_count; }
    uint32_t head_size() const;
    uint32_t local_head_size() const; // of the layers with a window

    // Names of tensors that start with a dot are the current layer's: ".attn_q" is "blk.7.attn_q".
    void begin_layer(uint32_t layer);
    void begin_output() { begin_layer(layer_count()); }

    bool has(std::string_view name) const;
    const Tensor &stored(std::string_view name) const;
    std::vector<float> floats(std::string_view name, uint64_t count) const;

    WeightId tensor(std::string_view name);
    WeightId float_tensor(std::string_view name); // whatever its type in the file
    WeightId flat_tensor(std::string_view name);  // as one vector, whatever its shape
    WeightId add_weight(const Tensor &view);
    WeightId add_vector(std::string name, std::vector<float> elements);

    // Adds an input with a row for each token, which the engine fills as TokenInput describes.
    ValueId token_input(std::string name, uint32_t width, uint32_t lookback, TokenInput::Fill fill);

    // These work like GraphBuilder's, and add the transform that a rotated matrix needs.
    virtual ValueId embed(WeightId table);
    ValueId matmul(ValueId x, WeightId matrix, WeightId bias = {});
    ValueId expert_matmul(ValueId x, ValueId routing, WeightId experts, WeightId biases = {});
    ValueId expert_sum(ValueId x, ValueId routing, WeightId experts, WeightId biases = {});

    // These take NAME.weight, and NAME.bias if the model has it.
    ValueId linear(ValueId x, std::string_view name);
    ValueId rms_norm(ValueId x, std::string_view name);
    ValueId layer_norm(ValueId x, std::string_view name);
    ValueId rms_norm(ValueId x, WeightId gain);
    ValueId rms_norm_by_groups(ValueId x, std::string_view name, uint32_t group_count);

    // These compute some outputs of a linear layer that the file stores joined with others: one
    // range of them, or every other run from run number `first` on.
    ValueId linear_part(ValueId x, std::string_view name, uint32_t first, uint32_t count);
    ValueId linear_alternate(ValueId x, std::string_view name, uint32_t run, uint32_t first);

    // The outputs are groups of two runs, as long as `runs` says. This computes run `which` of all.
    ValueId linear_ungrouped(ValueId x, std::string_view name, std::array<uint32_t, 2> runs,
                             uint32_t which);

    // Describes the current layer. Scores are scaled by 1 / sqrt(head_size) unless the file says
    // otherwise.
    AttentionShape attention_shape() const;

    CacheId attention_cache(const AttentionShape &shape);
    CacheId state_cache(uint32_t head_count, uint32_t head_size);
    CacheId latent_cache(uint32_t row_length);
    virtual ValueId self_attention(ValueId q, ValueId k, ValueId v, const AttentionShape &shape);

    // Call this once a layer has mixed its tokens. In the last layer no token affects another from
    // there on, so this drops the rows that were not selected.
    virtual ValueId needed_rows(ValueId x);

    // Multiplies by the output matrix, or by the embeddings if they are tied. `soft_cap` may be 0.
    virtual ValueId logits(ValueId x, float soft_cap = 0);

    // Texts of up to `max_length` tokens are computed with `replacement` in the place of `weight`.
    void replace_in_short_texts(uint32_t max_length, WeightId weight, WeightId replacement);

    // Adds the output ports of a language model, after which its subgraph takes no more nodes.
    void output_predictions(ValueId logits, uint32_t candidate_count);
    ModelGraph finish(ValueId logits, uint32_t candidate_count);

    // Ends a graph that has output ports of its own.
    ModelGraph finish_graph();

private:
    template <class View>
    ValueId linear_view(ValueId x, std::string_view name, View view);

    template <class T>
    std::optional<T> layer_element(std::string_view key) const;

    ValueId rotated(ValueId x, WeightId matrix, bool inverse = false);
    void refuse_unused_scales() const;
    void check_length(std::string_view key, size_t length, size_t wanted) const;
    WeightId optional_tensor(std::string_view name);
    CacheId grouped_cache(const PageGroup &group, bp_cache_info info);
    std::string prefixed(std::string_view key) const;
    std::string full_name(std::string_view name) const;

    const Model &model_;
    std::string architecture_;
    Metadata keys_;
    Rotations rotations_;
    std::map<std::pair<uint32_t, uint32_t>, ValueId> rotated_inputs_;  // by value and columns
    std::map<std::pair<uint32_t, uint32_t>, WeightId> rotation_signs_; // by columns and width
    uint32_t context_;
    uint32_t first_block_ = 0;
    uint32_t layer_ = 0;
    std::map<const Tensor *, WeightId> weights_;
    std::pair<WeightId, WeightId> short_replacement_;
    ModelGraph result_;
};

} // namespace backplane
