// A model's forward pass as one graph, before it is placed on devices.
#pragma once

#include <map>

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

struct ModelGraph {
    Graph graph;                        // without limits, page counts or outputs
    std::vector<WeightSource> sources;  // parallel to graph.weights
    std::vector<PageGroup> page_groups; // by bp_cache_info.page_table

    // Placement moves whole layers. The embedding belongs to the first, and the output head counts
    // as one more after the last.
    std::vector<uint32_t> node_layers;
    uint32_t layer_count = 0;

    ValueId logits;     // of the selected tokens
    ValueId candidates; // their top k

    uint32_t trained_context = 0;
    bool can_exceed_context = true; // false where positions index a table

    uint32_t vocabulary_size() const { return graph.values[logits.index].width; }
};

// `context` is the one that was asked for, or 0. Long RoPE turns faster in a short one.
ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t context = 0);

struct AttentionShape {
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;
};

// What an architecture is written with: the operations, and the model's numbers and tensors.
class ModelBuilder : public GraphBuilder {
public:
    explicit ModelBuilder(const Model &model);

    // `key` is without the architecture's prefix: "block_count" for "llama.block_count".
    template <class T>
    T parameter(std::string_view key) const {
        return model_.metadata.get<T>(prefixed(key));
    }

    template <class T>
    T parameter(std::string_view key, T fallback) const {
        return model_.metadata.find<T>(prefixed(key)).value_or(fallback);
    }

    uint32_t layer_count() const { return result_.layer_count; }
    bool is_last_layer() const { return layer_ + 1 == layer_count(); }
    AttentionShape attention_shape() const;

    // Names of tensors that start with a dot are the current layer's: ".attn_q" is "blk.7.attn_q".
    void begin_layer(uint32_t layer);
    void begin_output() { begin_layer(layer_count()); }

    WeightId tensor(std::string_view name);
    WeightId optional_tensor(std::string_view name);

    // These take NAME.weight, and NAME.bias if the model has it.
    ValueId linear(ValueId x, std::string_view name);
    ValueId rms_norm(ValueId x, std::string_view name, float epsilon);
    ValueId layer_norm(ValueId x, std::string_view name, float epsilon);

    // Some outputs of a linear layer that the file stores joined with others.
    ValueId linear_part(ValueId x, std::string_view name, uint32_t first, uint32_t count);

    // With the output matrix, or with the embeddings where they are tied.
    ValueId logits(ValueId x);

    // From the model's rope.* numbers and its divisors, if it has any.
    WeightId rope_frequencies(uint32_t head_size);

    // With a new cache, and scores scaled by 1 / sqrt(head_size).
    ValueId self_attention(ValueId q, ValueId k, ValueId v, const AttentionShape &shape);

    ModelGraph finish(ValueId logits, uint32_t candidate_count);

private:
    std::string prefixed(std::string_view key) const;
    std::string full_name(std::string_view name) const;
    const Tensor *find(std::string_view name) const;
    const Tensor &require(std::string_view name) const;
    WeightId add_weight(const bp_weight_info &info, WeightSource source);
    WeightId add_vector(std::string name, std::vector<float> elements);

    const Model &model_;
    std::string architecture_;
    uint32_t layer_ = 0;
    std::map<const Tensor *, WeightId> weights_;
    ModelGraph result_;
};

} // namespace backplane
