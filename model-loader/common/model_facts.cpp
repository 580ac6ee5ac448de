#include "model_facts.hpp"

#include <algorithm>

#include "embedder_keys.hpp"

namespace backplane {

ModelFacts facts_of(const Model &model) {
    ModelFacts facts{.format = model.format,
                     .family =
                         model.metadata.find<std::string>("general.architecture").value_or("")};
    facts.context = model.metadata.find<uint32_t>(facts.family + ".context_length").value_or(0);
    facts.embeds = is_embedder(model);
    std::map<std::string, uint64_t> parameters_by_type;
    uint64_t most = 0;
    for (const Tensor &tensor : model.tensors) {
        facts.bytes += tensor.byte_count();
        facts.parameters += tensor.element_count();
        if (const uint64_t sum = parameters_by_type[tensor.type_name()] += tensor.element_count();
            sum > most) {
            most = sum;
            facts.quantization = tensor.type_name();
        }
    }
    for (const auto &adapter : model.adapters) {
        facts.adapters.emplace_back(adapter->name, adapter->scale);
    }
    return facts;
}

} // namespace backplane
