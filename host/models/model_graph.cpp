#include "model_graph.hpp"

#include <fmt/core.h>

#include "architectures/architectures.hpp"

namespace backplane {

ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t context) {
    try {
        const Architecture architecture =
            find_architecture(model.metadata.get<std::string>("general.architecture"));
        if (model.tensors.empty()) {
            throw std::invalid_argument("it holds only a vocabulary, and no weights");
        }
        ModelBuilder builder(model, context);
        const ValueId logits = architecture(builder);
        return builder.finish(logits, candidate_count);
    } catch (const std::invalid_argument &error) {
        throw std::runtime_error(
            fmt::format("cannot run {}: {}", model.path.string(), error.what()));
    }
}

} // namespace backplane
