// Comments give shapes as in architectures/architectures.hpp. D is the model's width, and W the
// head's where that differs.
#include "draft_heads.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "additions.hpp"
#include "architectures/architectures.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

constexpr std::string_view assistant_name = "gemma4-assistant";
constexpr std::string_view eagle_name = "eagle3";
constexpr std::string_view streams_name = "qwen4exp";
constexpr std::string_view projection_ending = ".nextn.eh_proj.weight";

std::string architecture_of(const Model &model) {
    return model.metadata.find<std::string>("general.architecture").value_or("");
}

// Returns the first block of multi-token prediction, if the file has one.
std::optional<uint32_t> first_predicting_block(const Model &file) {
    const std::string prefix = architecture_of(file) + '.';
    const uint32_t blocks = file.metadata.find<uint32_t>(prefix + "block_count").value_or(0);
    const uint32_t first =
        blocks -
        std::min(blocks, file.metadata.find<uint32_t>(prefix + "nextn_predict_layers").value_or(0));
    return file.find_tensor(fmt::format("blk.{}{}", first, projection_ending))
               ? std::optional(first)
               : std::nullopt;
}

void add_renamed(Model &to, std::string name, Tensor tensor) {
    std::erase_if(to.tensors, [&](const Tensor &other) { return other.name == name; });
    tensor.name = std::move(name);
    to.tensors.push_back(std::move(tensor));
}

// Gives the head a tensor of the model, which the two then hold only once.
void lend(const Model &model, const std::string &name, Model &head, HeadGraph &result) {
    const Tensor *tensor = model.find_tensor(name);
    tensor = tensor ? tensor : model.find_tensor("token_embd.weight"); // which is then tied
    add_renamed(head, name, *tensor);
    result.shared_weights[name] = tensor->name;
}

// Cuts a matrix whose columns are for `count` values side by side.
std::vector<Tensor> column_parts(const Tensor &whole, uint64_t count, uint64_t width) {
    if (whole.shape.at(0) != count * width) {
        throw std::invalid_argument(fmt::format("{} has {} columns, and this model needs {}",
                                                whole.name, whole.shape[0], count * width));
    }
    std::vector<Tensor> parts;
    for (uint64_t first = 0; first < count * width; first += width) {
        parts.push_back(picked_columns(whole, width, [=](uint64_t at) { return first + at; }));
        parts.back().name += fmt::format("[:, {}:{}]", first, first + width);
    }
    return parts;
}

// Multiplies such values by such a matrix.
ValueId linear_of_joined(ModelBuilder &g, std::span<const ValueId> parts, std::string_view name) {
    const std::vector<Tensor> matrices =
        column_parts(g.stored(fmt::format("{}.weight", name)), parts.size(), g.width(parts[0]));
    const std::string bias = fmt::format("{}.bias", name);
    ValueId sum;
    for (size_t i = 0; i < parts.size(); ++i) {
        const ValueId product = g.matmul(parts[i], g.add_weight(matrices[i]),
                                         i == 0 && g.has(bias) ? g.tensor(bias) : WeightId{});
        sum = i == 0 ? product : g.add(sum, product);
    }
    return sum;
}

// ---- Multi-token prediction (DeepSeek-AI, 2024) ------------------------------------------------

// Builds one more layer of the model's own architecture, with another input.
class PredictingBuilder final : public ModelBuilder {
public:
    using ModelBuilder::ModelBuilder;

    ValueId embed(WeightId table) override {
        const ValueId token = ModelBuilder::embed(table); // [T, D]
        const ValueId parts[] = {
            rms_norm(token, ".nextn.enorm"),
            rms_norm(input(width(token), BP_ROWS_TOKENS, hidden_port), ".nextn.hnorm")};
        return linear_of_joined(*this, parts, ".nextn.eh_proj"); // [T, D]
    }

    ValueId logits(ValueId x, float soft_cap) override {
        output(x, hidden_port);
        return ModelBuilder::logits(x, soft_cap);
    }
};

// Qwen3.8's hidden rows are its C residual streams before they are mixed, and as in qwen4_exp.cpp
// they are halved. The matrix takes each stream by itself, beside the same token.
class StreamPredictingBuilder final : public ModelBuilder {
public:
    using ModelBuilder::ModelBuilder;

    ValueId embed(WeightId table) override {
        const ValueId token = rms_norm(ModelBuilder::embed(table), ".nextn.enorm"); // [T, D]
        const uint32_t count = stream_count(*this);
        const ValueId streams = GraphBuilder::rms_norm(
            input(count * width(token), BP_ROWS_TOKENS, hidden_port),
            flat_tensor(".nextn.hnorm.weight"),
            parameter<float>("attention.layer_norm_rms_epsilon") / 4); // [T, C*D]
        const std::vector<Tensor> parts =
            column_parts(stored(".nextn.eh_proj.weight"), 2, width(token));
        const ValueId x =
            head_matmul(streams, add_weight(stacked(std::vector(count, rounded_to_f16(parts[1])))));
        return scale(add(x, matmul(token, add_weight(concatenated(std::vector(count, parts[0]))))),
                     0.5f);
    }

    ValueId logits(ValueId x, float soft_cap) override {
        const auto &nodes = graph().nodes;
        const auto last_norm =
            std::ranges::find(nodes.rbegin(), nodes.rend(), BP_OP_RMS_NORM, &bp_node::op);
        output(ValueId{last_norm->inputs[0]}, hidden_port);
        return ModelBuilder::logits(x, soft_cap);
    }
};

// The head mixes its streams with matrices of its own, which some files have under the model's
// names. It attends to every position, since an indexer would need a state.
ModelGraph predicting_streams(Model head, uint32_t block, uint32_t candidates, uint32_t context) {
    for (const auto &[own, usual] : {std::pair{"shared_head_norm", "norm"},
                                     {"hc_head_norm", "norm"},
                                     {"hc_head_down", "down"},
                                     {"hc_head_up", "up"}}) {
        if (const Tensor *tensor =
                head.find_tensor(fmt::format("blk.{}.nextn.{}.weight", block, own))) {
            add_renamed(head, fmt::format("output_hc_{}.weight", usual), *tensor);
        }
    }
    head.metadata.set(fmt::format("{}.attention.compress_ratios", streams_name), 0U);
    StreamPredictingBuilder g(head, context, ModelBuilder::Blocks{block, 1});
    const ValueId logits = qwen4_exp(g);
    return g.finish(logits, candidates);
}

// Of several such layers, the first drafts every token. Nemotron's is two blocks, since each of its
// blocks is half a layer.
HeadGraph predicting_layer(Model head, const Model &model, const ModelGraph &graph,
                           uint32_t candidates, uint32_t context) {
    const std::string architecture = architecture_of(model);
    const std::optional<uint32_t> first = first_predicting_block(head);
    if (!first || architecture_of(head) != architecture) {
        throw std::invalid_argument("it is no head for the architecture " + architecture);
    }
    const auto in_block = [&](uint32_t offset, std::string_view name) {
        return head.find_tensor(fmt::format("blk.{}.{}.weight", *first + offset, name));
    };
    const bool is_split = !in_block(0, "nextn.shared_head_norm") && !in_block(1, "nextn.eh_proj") &&
                          in_block(1, "nextn.shared_head_norm");
    const Tensor *norm = in_block(is_split ? 1 : 0, "nextn.shared_head_norm");
    if (norm || (norm = model.find_tensor("output_norm.weight"))) {
        add_renamed(head, "output_norm.weight", *norm);
    }
    std::erase_if(head.tensors,
                  [](const Tensor &tensor) { return tensor.name.ends_with(".scale"); });

    // A list by layer need not reach the head, which always attends.
    const std::string kv_heads = architecture + ".attention.head_count_kv";
    if (const Value *value = head.metadata.find_value(kv_heads); value && value->is_array) {
        head.metadata.set(kv_heads,
                          std::ranges::max(*head.metadata.find_array<uint32_t>(kv_heads)));
    }

    HeadGraph result;
    lend(model, "token_embd.weight", head, result);
    lend(model, "output.weight", head, result);
    if (architecture == streams_name) {
        result.own = predicting_streams(std::move(head), *first, candidates, context);
        result.tapped_layers = {graph.layer_count};
        return result;
    }
    PredictingBuilder g(head, context, ModelBuilder::Blocks{*first, is_split ? 2U : 1U});
    const ValueId logits = find_architecture(architecture)(g);
    result.own = g.finish(logits, candidates);
    return result;
}

// ---- Gemma 4's assistant -----------------------------------------------------------------------

// Returns the attention of the model's last global layer, and that of its last local one.
std::array<const bp_node *, 2> last_attention(const Model &model, const ModelGraph &graph,
                                              uint32_t context) {
    ModelBuilder layers(model, context);
    std::array<const bp_node *, 2> last{};
    for (size_t i = 0; i < graph.graph.nodes.size(); ++i) {
        if (graph.graph.nodes[i].op == BP_OP_ATTENTION) {
            layers.begin_layer(graph.node_layers[i]);
            last[layers.attention_shape().is_local] = &graph.graph.nodes[i];
        }
    }
    return last;
}

// Its narrow layers have only queries, and attend to the model's keys and values.
HeadGraph gemma4_assistant(Model head, const Model &model, const ModelGraph &graph,
                           uint32_t candidates, uint32_t context) {
    if (architecture_of(model) != "gemma4") {
        throw std::invalid_argument("it drafts only for Gemma 4");
    }
    HeadGraph result;
    if (const Tensor *tied = head.find_tensor("token_embd.weight");
        tied && !head.find_tensor("output.weight")) {
        add_renamed(head, "output.weight", *tied);
    }
    lend(model, "token_embd.weight", head, result);
    const auto blocks = head.metadata.get<uint32_t>(fmt::format("{}.block_count", assistant_name));
    ModelBuilder g(head, context, ModelBuilder::Blocks{0, blocks});

    const ValueId position = g.input(1, BP_ROWS_TOKENS, next_position_port);
    Rope ropes[] = {model_rope(g, BP_ROPE_HALVES), local_rope(g, BP_ROPE_HALVES)};
    for (Rope &rope : ropes) {
        const size_t pairs = g.graph().weights[rope.frequencies.index].columns;
        rope.parameters.coordinates = position;
        rope.parameters.axes = g.add_vector("RoPE axes", std::vector(pairs, 0.0f));
    }
    const auto shared = last_attention(model, graph, context);

    const ValueId token = g.embed(g.tensor("token_embd.weight")); // [T, D]
    const ValueId parts[] = {g.scale(token, std::sqrt(static_cast<float>(g.width(token)))),
                             g.input(g.width(token), BP_ROWS_TOKENS, hidden_port)};
    ValueId x = linear_of_joined(g, parts, "nextn.pre_projection"); // [T, W]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool is_local = g.attention_shape().is_local;
        if (!shared[is_local]) {
            throw std::invalid_argument("it reads a kind of cache that the model lacks");
        }
        const CacheId cache = g.cache(graph.graph.caches[shared[is_local]->cache]);
        result.shared_caches[cache.index] = shared[is_local]->cache;

        ValueId h = g.linear(g.rms_norm(x, ".attn_norm"), ".attn_q"); // [T, H*d]
        h = ropes[is_local](g, g.rms_norm(h, ".attn_q_norm"));
        const uint32_t window = shared[is_local]->parameters.attention.window;
        h = g.needed_rows(g.attention(h, {}, {}, cache, {.scale = 1, .window = window}));
        x = g.needed_rows(x);
        x = g.add(x, g.rms_norm(g.linear(h, ".attn_output"), ".post_attention_norm")); // [T, W]

        h = gated_network(g, g.rms_norm(x, ".ffn_norm"), BP_ACTIVATION_GELU_TANH);
        x = g.add(x, g.rms_norm(h, ".post_ffw_norm")); // [T, W]
        x = g.scale(x, g.floats(".layer_output_scale.weight", 1)[0]);
    }

    g.begin_output();
    x = g.rms_norm(x, "output_norm");
    g.output(g.linear(x, "nextn.post_projection"), hidden_port); // [S, D]
    const ValueId logits = g.logits(x);                          // [S, V]
    result.own = g.finish(logits, candidates);
    return result;
}

// ---- EAGLE-3 (Li et al., 2025) -----------------------------------------------------------------

// Sets values side by side. A matrix of zeros with a bias gives the constant factors for that.
ValueId joined(ModelBuilder &g, std::span<const ValueId> parts) {
    Tensor zeros = make_vector("zeros", std::vector(parts.size() * g.width(parts[0]), 0.0f));
    zeros.shape = {g.width(parts[0]), parts.size()};
    const WeightId matrix = g.add_weight(zeros);
    ValueId row;
    for (size_t index = 0; index < parts.size(); ++index) {
        std::vector<float> place(parts.size());
        place[index] = 1;
        const ValueId factors = g.matmul(parts[0], matrix, g.add_vector("place", place));
        row = g.spread_streams(parts[index], factors, row);
    }
    return row;
}

// Returns the model's id of each token that the head can draft.
std::vector<int32_t> drafted_tokens(const Tensor &table, uint32_t count, uint32_t vocabulary_size) {
    std::vector<int64_t> ids(count);
    if (table.type_name() != "i64" || table.element_count() != count) {
        throw std::invalid_argument(fmt::format("d2t is not a list of {} tokens", count));
    }
    table.read(0, std::as_writable_bytes(std::span(ids)));
    if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= vocabulary_size) {
        throw std::invalid_argument("d2t names a token that the model lacks");
    }
    return {ids.begin(), ids.end()};
}

// One Llama layer, whose attention reads the token and the hidden row side by side. The model's
// hidden rows are a mix of the inputs of three of its layers, by default those that vLLM takes.
HeadGraph eagle3(Model head, const Model &model, const ModelGraph &graph, uint32_t candidates,
                 uint32_t context) {
    HeadGraph result;
    for (const char *name : {"token_embd.weight", "output.weight"}) {
        if (!head.find_tensor(name)) {
            lend(model, name, head, result);
        }
    }
    ModelBuilder g(head, context, ModelBuilder::Blocks{0, 1});
    const Rope rope = model_rope(g, BP_ROPE_ADJACENT);

    const ValueId token = g.embed(g.tensor("token_embd.weight"));     // [T, W]
    ValueId x = g.input(g.width(token), BP_ROWS_TOKENS, hidden_port); // [T, W]
    const ValueId parts[] = {g.rms_norm(token, ".attn_norm"), g.rms_norm(x, ".attn_norm_2")};
    const ValueId q = linear_of_joined(g, parts, ".attn_q"); // [T, H*d]
    const ValueId k = linear_of_joined(g, parts, ".attn_k"); // [T, G*d]
    const ValueId v = linear_of_joined(g, parts, ".attn_v"); // [T, G*d]
    const ValueId turned = rope(g, q);
    const ValueId h = g.needed_rows(g.self_attention(turned, rope(g, k), v, g.attention_shape()));
    x = g.needed_rows(g.parameter("norm_before_residual", false) ? parts[1] : x);
    x = g.add(x, g.linear(h, ".attn_output"));        // [S, W]
    x = add_swiglu(g, x, g.rms_norm(x, ".ffn_norm")); // [S, W]

    g.begin_output();
    g.output(x, hidden_port);
    const ValueId logits = g.logits(g.rms_norm(x, "output_norm"));
    g.output_predictions(logits, candidates);
    if (g.has("d2t")) {
        result.token_ids =
            drafted_tokens(g.stored("d2t"), g.width(logits), graph.vocabulary_size());
    }

    g.begin_subgraph();
    const uint32_t layers = graph.layer_count;
    result.tapped_layers = g.has_parameter("target_layers")
                               ? g.parameters<uint32_t>("target_layers", 3)
                               : std::vector{2U, layers / 2, std::max(layers, 3U) - 3};
    const auto width = static_cast<uint32_t>(g.stored("fc.weight").shape.at(0) / 3);
    const ValueId taps[] = {g.input(width), g.input(width), g.input(width)};
    g.output(g.parameter("norm_before_fc", false)
                 ? g.linear(g.rms_norm(joined(g, taps), "enc.output_norm"), "fc")
                 : linear_of_joined(g, taps, "fc"),
             hidden_port); // [T, W]
    result.own = g.finish_graph();
    return result;
}

} // namespace

bool is_draft_head(const Model &file) {
    const auto is_of_first_block = [](const Tensor &tensor) {
        return tensor.name.starts_with("blk.0.");
    };
    const std::string architecture = architecture_of(file);
    return architecture == assistant_name || architecture == eagle_name ||
           (first_predicting_block(file) && std::ranges::none_of(file.tensors, is_of_first_block));
}

// EAGLE-3's list of tokens has a type that no backend runs.
Model load_draft_head(const std::filesystem::path &path, LoadOptions options) {
    options.only_describes = true;
    return load_model(path, options);
}

void attach_draft_head(Model &model, const LoadOptions &options) {
    if (model.format != "gguf" || own_draft_head(model)) {
        return;
    }
    try {
        if (const std::filesystem::path file = find_draft_head(model.path); !file.empty()) {
            model.draft_head = std::make_shared<Model>(load_draft_head(file, options));
        }
    } catch (const std::runtime_error &error) {
        model.notices.push_back(fmt::format("it runs without its draft head ({})", error.what()));
    }
}

const Model *own_draft_head(const Model &model) {
    return first_predicting_block(model) ? &model : model.draft_head.get();
}

HeadGraph build_draft_head(const Model &head, const Model &model, const ModelGraph &graph,
                           uint32_t candidate_count, uint32_t context) {
    // The tokenizer's lists are large, and no head needs them.
    Model own{.path = head.path, .tensors = head.tensors};
    for (const auto &[key, value] : head.metadata.entries()) {
        if (!key.starts_with("tokenizer.")) {
            own.metadata.set(key, value);
        }
    }
    context = context != 0 ? context : graph.trained_context;
    const std::string architecture = architecture_of(head);
    return architecture == assistant_name
               ? gemma4_assistant(std::move(own), model, graph, candidate_count, context)
           : architecture == eagle_name
               ? eagle3(std::move(own), model, graph, candidate_count, context)
               : predicting_layer(std::move(own), model, graph, candidate_count, context);
}

} // namespace backplane
