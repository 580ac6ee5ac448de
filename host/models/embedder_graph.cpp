#include "embedder_graph.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "architectures/architectures.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// A text takes one step, and the scratch memory of a step grows with its length. So a model that
// knows longer texts gets them only on request.
constexpr uint32_t longest_default_text = 8192;

// Lets an architecture that was written for a language model end in its last hidden states.
class StateBuilder final : public ModelBuilder {
public:
    StateBuilder(const Model &model, uint32_t context, Pooling pooling)
        : ModelBuilder(model, context), is_causal(parameter("attention.causal", true)),
          pooling_(pooling) {}

    // A window reaches half its size to either side.
    ValueId self_attention(ValueId q, ValueId k, ValueId v, const AttentionShape &shape) override {
        if (is_causal) {
            return ModelBuilder::self_attention(q, k, v, shape);
        }
        if (shape.parameters.soft_cap != 0 || shape.parameters.sinks.index != BP_NONE) {
            throw std::invalid_argument("attention both ways takes no soft cap and no sinks");
        }
        const uint32_t window =
            shape.is_local ? parameter<uint32_t>("attention.sliding_window") / 2 + 1 : 0;
        return encoder_attention(q, k, v, {shape.head_size, shape.parameters.scale, window});
    }

    ValueId needed_rows(ValueId x) override {
        return pooling_ == Pooling::mean ? x : ModelBuilder::needed_rows(x);
    }

    ValueId logits(ValueId x, float /*soft_cap*/) override { return x; }

    const bool is_causal;

private:
    Pooling pooling_;
};

Architecture find_embedder(std::string_view name) {
    if (name == "bert" || name == "nomic-bert") {
        return name == "bert" ? bert : nomic_bert;
    }
    try {
        return find_architecture(name == "gemma-embedding" ? "gemma3" : name);
    } catch (const std::invalid_argument &) {
        throw std::invalid_argument(
            fmt::format("its architecture is '{}', and those known to embed are bert, nomic-bert, "
                        "gemma-embedding and the language models",
                        name));
    }
}

Pooling own_pooling(const Model &model) {
    const Metadata &keys = model.metadata;
    const uint32_t stored = keys.find<uint32_t>(architecture_key(keys, pooling_key)).value_or(0);
    if (stored > static_cast<uint32_t>(Pooling::rank)) {
        throw std::invalid_argument(
            fmt::format("its pooling_type {} is unknown; choose one with --pooling", stored));
    }
    if (stored != 0) {
        return static_cast<Pooling>(stored);
    }
    if (model.find_tensor("cls.output.weight")) {
        return Pooling::rank;
    }
    return is_embedder(model) ? Pooling::mean : Pooling::last;
}

// A server's one -c also serves its language models, so more than the model knows is no error.
uint32_t text_length(const Metadata &keys, uint32_t context) {
    const uint32_t usual =
        std::min(keys.find<uint32_t>(text_length_key).value_or(UINT32_MAX), longest_default_text);
    return std::min(keys.get<uint32_t>(architecture_key(keys, "context_length")),
                    context != 0 ? context : usual);
}

ValueId tanh_of(ModelBuilder &g, ValueId x) {
    return g.soft_cap(x, 1);
}

ValueId dense_layers(ModelBuilder &g, ValueId x, const Metadata &keys) {
    auto activations =
        keys.find_array<std::string>(dense_activations_key).value_or(std::vector<std::string>());
    for (size_t index = 0; g.has(dense_layer_name(index) + ".weight"); ++index) {
        x = g.linear(x, dense_layer_name(index));
        activations.resize(std::max(activations.size(), index + 1), "identity");
        if (activations[index] == "tanh") {
            x = tanh_of(g, x);
        } else if (activations[index] == "gelu") {
            x = g.activation(x, BP_ACTIVATION_GELU);
        } else if (activations[index] != "identity") {
            throw std::invalid_argument(
                fmt::format("its activation '{:.40}' is unknown", activations[index]));
        }
    }
    return x;
}

std::vector<int32_t> score_tokens(const Metadata &keys) {
    if (auto listed = keys.find_array<int32_t>(score_tokens_key)) {
        return *std::move(listed);
    }
    const StringList &tokens = keys.get_strings("tokenizer.ggml.tokens");
    std::vector<int32_t> ids;
    for (const std::string_view answer : {"yes", "no"}) {
        for (size_t id = 0; id < tokens.size(); ++id) {
            if (tokens[id] == answer) {
                ids.push_back(static_cast<int32_t>(id));
                break;
            }
        }
    }
    if (ids.size() != 2) {
        throw std::invalid_argument("it has no head that ranks, and no tokens 'yes' and 'no'");
    }
    return ids;
}

// A language model answers whether the document suits the query, so only those logits are computed.
ValueId answer_logits(ModelBuilder &g, ValueId x, const Metadata &keys) {
    const Tensor &all = g.stored(g.has("output.weight") ? "output.weight" : "token_embd.weight");
    const std::vector<int32_t> ids = score_tokens(keys);
    if (std::ranges::any_of(
            ids, [&](int32_t id) { return static_cast<uint64_t>(id) >= row_count(all); })) {
        throw std::invalid_argument("it scores documents by a token that it does not have");
    }
    const auto pick = [ids](uint64_t row) { return static_cast<uint64_t>(ids[row]); };
    return g.matmul(x, g.add_weight(widened_to_f32(picked_rows(all, ids.size(), pick))));
}

ValueId rank_head(StateBuilder &g, ValueId x, const Metadata &keys) {
    if (!g.has("cls.output.weight")) {
        if (!g.is_causal) {
            throw std::invalid_argument("it has no head that ranks documents; name a reranker");
        }
        return answer_logits(g, x, keys);
    }
    if (!g.is_causal && !g.has("cls.weight")) {
        throw std::invalid_argument(
            "its converter left out the pooler, cls.weight, without which its scores are wrong; "
            "name the model's Hugging Face folder, or convert that with `backplane quantize`");
    }
    return g.linear(g.is_causal ? x : tanh_of(g, g.linear(x, "cls")), "cls.output");
}

EmbedderGraph embedder_graph(const Model &model, Pooling pooling, uint32_t length) {
    const Metadata &keys = model.metadata;
    const Architecture architecture = find_embedder(keys.get<std::string>("general.architecture"));
    StateBuilder g(model, length, pooling);
    ValueId x = architecture(g); // [T, D] for a mean, and else [S, D]
    if (pooling == Pooling::mean) {
        x = g.pool_rows(x, BP_POOL_MEAN, 0); // [S, D]
    }
    x = pooling == Pooling::rank ? rank_head(g, x, keys) : dense_layers(g, x, keys);
    if (pooling == Pooling::rank && g.width(x) > 2) {
        throw std::invalid_argument(fmt::format(
            "it sorts texts into {} classes, where a reranker has one or two", g.width(x)));
    }
    g.output(x, embedding_port);

    const auto labels =
        keys.find_array<std::string>(architecture_key(keys, "classifier.output_labels"));
    const bool says_yes_first =
        !g.has("cls.output.weight") || (labels && !labels->empty() && labels->front() == "yes");
    EmbedderGraph result{g.finish_graph(), pooling, g.is_causal, length, says_yes_first ? 0U : 1U};
    if ((!result.is_causal && !result.model.page_groups.empty()) ||
        !result.model.token_inputs.empty()) {
        throw std::invalid_argument(
            "some of its layers serve only to continue a text; name another model");
    }
    return result;
}

} // namespace

EmbedderGraph build_embedder_graph(const Model &model, std::optional<Pooling> pooling,
                                   uint32_t context) {
    try {
        if (model.tensors.empty()) {
            throw std::invalid_argument("it holds only a vocabulary, and no weights");
        }
        if (!model.adapters.empty()) {
            throw std::invalid_argument("a model embeds without adapters; leave out --lora");
        }
        return embedder_graph(model, pooling ? *pooling : own_pooling(model),
                              text_length(model.metadata, context));
    } catch (const std::invalid_argument &error) {
        throw std::runtime_error(
            fmt::format("cannot run {}: {}", model.path.string(), error.what()));
    }
}

} // namespace backplane
