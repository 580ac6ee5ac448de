#include "recipes.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>

namespace backplane {
namespace {

constexpr auto recipes = std::to_array<Recipe>({
    {"F32", BP_TYPE_F32, 0},
    {"F16", BP_TYPE_F16, 1},
    {"BF16", BP_TYPE_BF16, 32},
    {"Q8_0", BP_TYPE_Q8_0, 7},
    {"Q4_0", BP_TYPE_Q4_0, 2},
    {"Q4_1", BP_TYPE_Q4_1, 3},
    {"Q5_0", BP_TYPE_Q5_0, 8},
    {"Q5_1", BP_TYPE_Q5_1, 9},
    {"Q2_K", BP_TYPE_Q2_K, 10},
    {"Q3_K_M", BP_TYPE_Q3_K, 12},
    {"IQ4_XS", BP_TYPE_IQ4_XS, 30},
    {"Q4_K_S", BP_TYPE_Q4_K, 14, true},
    {"Q4_K_M", BP_TYPE_Q4_K, 15},
    {"Q5_K_M", BP_TYPE_Q5_K, 17},
    {"Q6_K", BP_TYPE_Q6_K, 18},
});

// Of a count for each layer, this returns the largest.
uint32_t count_in(const Metadata &metadata, const std::string &name) {
    const std::string key =
        metadata.find<std::string>("general.architecture").value_or("") + '.' + name;
    if (const Value *value = metadata.find_value(key); value && value->is_array) {
        return value->size() == 0 ? 0
                                  : std::ranges::max(metadata.find_array<uint32_t>(key).value());
    }
    return metadata.find<uint32_t>(key).value_or(0);
}

bool shares_keys_widely(const Metadata &metadata) {
    const uint32_t kv_heads = count_in(metadata, "attention.head_count_kv");
    return kv_heads != 0 && count_in(metadata, "attention.head_count") / kv_heads >= 4;
}

bool contains(std::string_view name, std::string_view part) {
    return name.find(part) != std::string_view::npos;
}

// These are a tiny share of a model. They are added to activations, scale them, or choose experts.
bool stays_f32(const Tensor &tensor) {
    return tensor.element_count() == tensor.shape[0] || tensor.name.ends_with(".bias") ||
           tensor.name.ends_with(".ssm_a") || tensor.name.ends_with(".ssm_d") ||
           std::ranges::any_of(std::array{"position_embd", "token_types", "cls.", "_norm.",
                                          "ffn_gate_inp", "conv1d", ".conv."},
                               [&](const char *part) { return contains(tensor.name, part); });
}

// A tensor that is in no layer counts as being beyond them all.
uint64_t layer_of(std::string_view name) {
    constexpr std::string_view prefix = "blk.";
    uint64_t layer = UINT64_MAX;
    if (name.starts_with(prefix)) {
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
    }
    return layer;
}

// These are the first and the last eighth of the layers, and every third of those between.
bool is_sensitive_layer(uint64_t layer, uint64_t layer_count) {
    const uint64_t eighth = layer_count / 8;
    return layer != UINT64_MAX &&
           (layer < eighth || layer >= 7 * layer_count / 8 || (layer - eighth) % 3 == 2);
}

// Returns a type at least as fine with shorter blocks, for rows that are not whole blocks of
// `type`.
bp_type substitute_for(bp_type type) {
    switch (type) {
    case BP_TYPE_Q2_K:
    case BP_TYPE_Q3_K:
        return BP_TYPE_Q4_0;
    case BP_TYPE_IQ4_XS:
        return BP_TYPE_IQ4_NL;
    case BP_TYPE_Q4_K:
        return BP_TYPE_Q5_0;
    case BP_TYPE_Q5_K:
        return BP_TYPE_Q5_1;
    case BP_TYPE_Q6_K:
        return BP_TYPE_Q8_0;
    }
    return BP_TYPE_F16; // which fits any row, and is finer than any quant
}

} // namespace

std::span<const Recipe> known_recipes() {
    return recipes;
}

const Recipe &recipe_of(bp_type type, bool is_small) {
    const auto found = std::ranges::find_if(recipes, [=](const Recipe &recipe) {
        return recipe.type == type && recipe.is_small == is_small;
    });
    if (found == recipes.end()) {
        throw std::invalid_argument("a model cannot be written in this type");
    }
    return *found;
}

TypeChooser::TypeChooser(const Model &model, bp_type type, bool pure, bool is_small)
    : type_(type), pure_(pure), is_small_(is_small),
      shares_keys_widely_(shares_keys_widely(model.metadata)),
      output_name_(model.find_tensor("output.weight") ? "output.weight" : "token_embd.weight"),
      layer_count_(count_in(model.metadata, "block_count")),
      expert_count_(count_in(model.metadata, "expert_count")) {}

bp_type TypeChooser::choose(const Tensor &tensor) const {
    if (stays_f32(tensor)) {
        return BP_TYPE_F32;
    }
    if (tensor.type == BP_TYPE_MXFP4) { // trained as such, so any other type is larger or worse
        return tensor.type;
    }
    bp_type type = wanted_for(tensor.name);
    while (tensor.shape[0] % bp_traits(type).block_length != 0) {
        type = substitute_for(type);
    }
    return type;
}

bp_type TypeChooser::wanted_for(std::string_view name) const {
    if (pure_ || type_ == BP_TYPE_Q8_0 || bp_traits(type_).block_length == 1) {
        return type_;
    }
    // Errors in the output matrix go straight into the logits, and cost the most.
    if (name == output_name_) {
        return BP_TYPE_Q6_K;
    }
    // Beside Mixtral's eight large experts, attention costs next to nothing.
    if (expert_count_ == 8) {
        if (contains(name, "attn_k.") || contains(name, "attn_v.")) {
            return BP_TYPE_Q8_0;
        }
        if (contains(name, "attn_output.") && bp_traits(type_).block_length == 256) {
            return type_ == BP_TYPE_Q6_K ? type_ : bp_type{BP_TYPE_Q5_K};
        }
    }
    if (contains(name, "attn_v.") || contains(name, "attn_qkv.")) {
        return for_values(layer_of(name));
    }
    if (contains(name, "ffn_down")) {
        return for_feed_forward_output(layer_of(name));
    }
    return contains(name, "attn_output.") ? one_step_finer() : type_;
}

// The mixtures of 2 and 3 bits spend a bit more on every matrix that adds to the residual stream.
bp_type TypeChooser::one_step_finer() const {
    switch (type_) {
    case BP_TYPE_Q2_K:
        return BP_TYPE_Q3_K;
    case BP_TYPE_Q3_K:
        return BP_TYPE_Q4_K;
    }
    return type_;
}

bp_type TypeChooser::in_medium_mixture(uint64_t layer) const {
    const bool is_medium = (type_ == BP_TYPE_Q4_K && !is_small_) || type_ == BP_TYPE_Q5_K;
    return is_medium && is_sensitive_layer(layer, layer_count_) ? bp_type{BP_TYPE_Q6_K}
                                                                : one_step_finer();
}

bp_type TypeChooser::for_values(uint64_t layer) const {
    if (type_ == BP_TYPE_Q2_K && shares_keys_widely_) {
        return BP_TYPE_Q4_K;
    }
    const bool takes_5_bits = (type_ == BP_TYPE_Q3_K && layer < 2) || (is_small_ && layer < 4) ||
                              (type_ == BP_TYPE_IQ4_XS && shares_keys_widely_);
    return takes_5_bits ? bp_type{BP_TYPE_Q5_K} : in_medium_mixture(layer);
}

bp_type TypeChooser::for_feed_forward_output(uint64_t layer) const {
    const bool takes_5_bits = (type_ == BP_TYPE_Q3_K && layer < layer_count_ / 16) ||
                              ((is_small_ || type_ == BP_TYPE_IQ4_XS) && layer < layer_count_ / 8);
    return takes_5_bits ? bp_type{BP_TYPE_Q5_K} : in_medium_mixture(layer);
}

} // namespace backplane
