// Declares what LLaMA's descendants in transformers have in common.
#pragma once

#include "architecture.hpp"

namespace backplane::huggingface {

// These are the defaults of an architecture's configuration class. A size of 0 has to be given, or
// follows from the others.
struct DecoderDefaults {
    uint32_t context = 0;
    uint32_t heads = 0;
    uint32_t kv_heads = 0;
    uint32_t head_size = 0;
    uint32_t window = 0;           // 0 where there is none
    uint32_t original_context = 0; // before RoPE was stretched
    double epsilon = 1e-6;
    double rope_base = 10000;
    double rotated_share = 0; // of a head; 0 where the architecture always rotates all of it
    bool uses_gelu = false;   // or SiLU
    bool ties_embeddings = false;
    bool has_heads_by_layer = false; // which per_layer_config gives
};

class Decoder {
public:
    // Sets the sizes that every decoder has.
    Decoder(const JsonNode &config, const Keys &keys, const DecoderDefaults &defaults);

    // Returns sliding_window, which is 0 if there is none.
    uint32_t window() const;

    // Says which layers layer_types gives a window. Without it, those do that `slides`.
    std::vector<bool> sliding_layers(const std::function<bool(uint32_t layer)> &slides) const;

    // Gives the window to these layers.
    void set_window(const std::vector<bool> &slides) const;

    // Gives the window to every layer, for the models that do not read layer_types.
    void set_window_everywhere() const;

    // Sets the RoPE, and adds LLaMA's rules for the names that `own` has none for.
    Architecture finish(std::vector<TensorRule> own) const;

    uint32_t layers;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_size;

private:
    const JsonNode &config_;
    const Keys &keys_;
    DecoderDefaults defaults_;
};

void set_experts(const Keys &keys, const JsonNode &count, const JsonNode &used,
                 const JsonNode &width);

// These are the defaults of a router that uses the sigmoid.
struct RoutingDefaults {
    double scale = 1;
    uint32_t groups = 1;
    uint32_t chosen_groups = 1;
};

void set_sigmoid_routing(const JsonNode &config, const Keys &keys,
                         const RoutingDefaults &defaults = {});

// Makes neighbours of the elements of a head that transformers pairs for RoPE.
Rearrange interleave(uint64_t heads, uint64_t head_size);

// Adds the rules for models whose GGUF files pair neighbouring elements of a head for RoPE.
std::vector<TensorRule> with_adjacent_pairs(const Decoder &decoder, std::vector<TensorRule> rules);

// Adds the rules for the norms of queries and keys.
std::vector<TensorRule> with_query_key_norms(std::vector<TensorRule> rules = {});

// Takes the first half of a matrix's rows, or with 1 the second.
Rearrange half_of_rows(uint64_t half);

// Gives the taps of a convolution in which each channel sees only itself as a matrix.
Tensor taps_as_matrix(Tensor taps);

// Turns the logarithms of the rates at which a state decays into those rates, which are negative.
Tensor decay_rates(Tensor logarithms);

// Adds the rules for experts under "mlp.experts", stored one by one or all together.
std::vector<TensorRule> with_expert_rules(std::vector<TensorRule> rules);

// Some norms multiply by 1 + w, where GGUF stores the sum. This shifts all that have no other rule.
Architecture with_shifted_norms(Architecture architecture);

// Returns the entries of layer_types, one for each layer, or none if config.json has no such list.
std::vector<JsonNode> layer_types(const JsonNode &config);

// Returns whether an entry of layer_types is "full_attention". It must be that or `other_type`.
bool attends_fully(const JsonNode &type, std::string_view other_type);

// Works like JsonNode::size_or, but allows 0.
uint32_t count_or(const JsonNode &node, uint32_t fallback);

// Checks the length of one side of a tensor against what config.json says of it.
void require_heads(const Tensor &tensor, uint64_t length, uint64_t heads, uint64_t head_size);

// Sets the rope.* keys, of the layers without a window where the two kinds differ. Returns the
// tensors in which GGUF keeps a divisor for each pair's frequency.
std::vector<Tensor> translate_rope(const JsonNode &config, const Keys &keys, uint32_t head_size,
                                   const DecoderDefaults &defaults);

// Sets how many of RoPE's pairs follow time, row and column, in the Qwen models that see images.
void set_rope_sections(const JsonNode &config, const Keys &keys, std::vector<int32_t> usual);

// Sets the RoPE of the layers with a window, in the models where they have their own.
void translate_local_rope(const JsonNode &config, const Keys &keys, double usual_base);

// Returns the settings of RoPE, of the layers without a window where the two kinds differ.
JsonNode rope_of(const JsonNode &config);

} // namespace backplane::huggingface
