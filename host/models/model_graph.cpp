#include "model_graph.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "adapter.hpp"
#include "adapter_nodes.hpp"
#include "architectures/architectures.hpp"
#include "draft_heads.hpp"
#include "embedder_keys.hpp"
#include "image_nodes.hpp"

namespace backplane {
namespace {

std::vector<AdapterUse> adapter_uses(const Model &model) {
    if (model.adapters.empty()) {
        return {AdapterUse::none};
    }
    if (model.switches_adapters) {
        return {AdapterUse::none, AdapterUse::all, AdapterUse::by_row};
    }
    const auto off = std::ranges::count(model.adapters, 0.0f, &Adapter::scale);
    return {off == 0                            ? AdapterUse::all
            : off == std::ssize(model.adapters) ? AdapterUse::none
                                                : AdapterUse::by_row};
}

// Writes each subgraph anew for every way in which steps may use the tower and the adapters.
ModelGraph with_variants(const Model &model, const ModelGraph &plain) {
    ModelGraph result = without_nodes(plain);
    for (const AdapterUse use : adapter_uses(model)) {
        result.variants.push_back({false, use});
        if (model.tower) {
            result.variants.push_back({true, use});
        }
    }

    AdapterNodes adapters(model, plain, result);
    const auto images = model.tower ? std::make_unique<ImageNodes>(model, plain, result) : nullptr;
    for (const Variant &variant : result.variants) {
        for (uint32_t subgraph = 0; subgraph < plain.graph.subgraphs.size(); ++subgraph) {
            VariantWriter writer(plain, subgraph, result);
            writer.copy_nodes([&](const bp_node &node, size_t index) {
                if (!variant.takes_images) {
                    return adapters.write(writer, node, variant.adapters);
                }
                const bp_node adjusted = images->adjusted(writer, node, index);
                return images->joined(writer, adapters.write(writer, adjusted, variant.adapters),
                                      index);
            });
        }
    }
    return result;
}

} // namespace

ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t context) {
    try {
        if (is_embedder(model)) {
            throw std::invalid_argument(
                "it embeds text, and does not continue it; use `backplane embed` "
                "or /v1/embeddings, or name another model");
        }
        if (is_draft_head(model)) {
            throw std::invalid_argument("it only drafts for another model; name that with -m, and "
                                        "this file with -md");
        }
        const Architecture architecture =
            find_architecture(model.metadata.get<std::string>("general.architecture"));
        if (model.tensors.empty()) {
            throw std::invalid_argument("it holds only a vocabulary, and no weights");
        }
        ModelBuilder builder(model, context);
        const ValueId logits = architecture(builder);
        ModelGraph plain = builder.finish(logits, candidate_count);
        return model.tower || !model.adapters.empty() ? with_variants(model, plain)
                                                      : std::move(plain);
    } catch (const std::invalid_argument &error) {
        throw std::runtime_error(
            fmt::format("cannot run {}: {}", model.path.string(), error.what()));
    }
}

} // namespace backplane
