// The gated feed-forward network of the current layer, dense or as a mixture of experts.
#pragma once

#include "model_builder.hpp"

namespace backplane {

// down(activation(gate(x)) * up(x)). `suffix` ends the three names: "_shexp" for a shared expert.
ValueId gated_network(ModelBuilder &g, ValueId x, uint32_t activation,
                      std::string_view suffix = {});

bool has_experts(const ModelBuilder &g);

// From a score for each expert, the ones that each token uses and their shares.
ValueId choose_experts(ModelBuilder &g, ValueId scores, WeightId factors = {});

// `part` is "gate" or "up": that product of each chosen expert.
ValueId expert_linear(ModelBuilder &g, ValueId x, ValueId routing, std::string_view part);

// The "down" products of the chosen experts, added up by their shares.
ValueId mix_experts(ModelBuilder &g, ValueId x, ValueId routing);

// gated_network() for each chosen expert, mixed.
ValueId gated_experts(ModelBuilder &g, ValueId x, ValueId routing, uint32_t activation);

// With SiLU, and with experts if the layer has a router.
ValueId swiglu(ModelBuilder &g, ValueId x);

} // namespace backplane
