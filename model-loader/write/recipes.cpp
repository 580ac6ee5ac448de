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
    {"Q4_K_M", BP_TYPE_Q4_K, 15},
    {"Q5_K_M", BP_TYPE_Q5_K, 17},
    {"Q6_K", BP_TYPE_Q6_K, 18},
});

uint32_t count_in(const Metadata &metadata, const std::string &key) {
    const auto architecture = metadata.find<std::string>("general.architecture");
    return architecture ? metadata.find<uint32_t>(*architecture + '.' + key).value_or(0) : 0;
}

bool contains(std::string_view name, std::string_view part) {
    return name.find(part) != std::string_view::npos;
}

// These are a tiny share of a model. They are added to activations, scale them, or choose experts.
bool stays_f32(const Tensor &tensor) {
    return tensor.element_count() == tensor.shape[0] || tensor.name.ends_with(".bias") ||
           std::ranges::any_of(
               std::array{"position_embd", "_norm.", "ffn_gate_inp", "conv1d", ".conv."},
               [&](const char *part) { return contains(tensor.name, part); });
}

// These are the first and the last eighth of the layers, and every third of those between.
bool is_sensitive_layer(std::string_view name, uint64_t layer_count) {
    constexpr std::string_view prefix = "blk.";
    uint64_t layer = 0;
    if (!name.starts_with(prefix) ||
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer).ec !=
            std::errc()) {
        return false;
    }
    const uint64_t eighth = layer_count / 8;
    return layer < eighth || layer >= 7 * layer_count / 8 || (layer - eighth) % 3 == 2;
}

// Returns a type at least as fine with shorter blocks, for rows that are not whole blocks of
// `type`.
bp_type substitute_for(bp_type type) {
    switch (type) {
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

const Recipe &recipe_of(bp_type type) {
    const auto found = std::ranges::find(recipes, type, &Recipe::type);
    if (found == recipes.end()) {
        throw std::invalid_argument("a model cannot be written in this type");
    }
    return *found;
}

TypeChooser::TypeChooser(const Model &model, bp_type type, bool pure)
    : type_(type), pure_(pure),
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
        if (contains(name, "attn_output.") && type_ == BP_TYPE_Q4_K) {
            return BP_TYPE_Q5_K;
        }
    }
    const bool is_mixture = type_ == BP_TYPE_Q4_K || type_ == BP_TYPE_Q5_K;
    const bool is_sensitive =
        contains(name, "attn_v.") || contains(name, "attn_qkv.") || contains(name, "ffn_down");
    return is_mixture && is_sensitive && is_sensitive_layer(name, layer_count_)
               ? bp_type{BP_TYPE_Q6_K}
               : type_;
}

} // namespace backplane
