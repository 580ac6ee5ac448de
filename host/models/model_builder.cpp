#include "model_builder.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "families.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// Layers that see everything, layers with the model's one window, and recurrent layers.
constexpr uint32_t max_page_groups = 3;

bp_weight_info weight_info(const Tensor &tensor) {
    constexpr uint64_t longest_side = 1 << 24; // the most that top-k can index
    std::vector<uint64_t> sides = tensor.shape;
    sides.resize(3, 1);
    if (tensor.shape.empty() || sides[0] * sides[1] * sides[2] != tensor.element_count() ||
        tensor.element_count() == 0 || std::ranges::max(sides) > longest_side) {
        throw std::invalid_argument(
            fmt::format("tensor {} has the shape [{}], not that of a matrix with sides up to {}",
                        tensor.name, fmt::join(tensor.shape, ", "), longest_side));
    }
    return {.type = tensor.type,
            .columns = static_cast<uint32_t>(sides[0]),
            .rows = static_cast<uint32_t>(sides[1]),
            .depth = static_cast<uint32_t>(sides[2]),
            .hints = tensor.hints};
}

uint32_t checked_head_size(uint32_t size) {
    if (size == 0 || size > 4096) {
        throw std::invalid_argument(
            fmt::format("it declares heads of size {}, and the limit is 1 to 4096", size));
    }
    return size;
}

uint32_t checked_head_count(uint32_t count) {
    if (count == 0 || count > 4096) {
        throw std::invalid_argument(
            fmt::format("it declares {} attention heads, and the limit is 1 to 4096", count));
    }
    return count;
}

} // namespace

ModelBuilder::ModelBuilder(const Model &model, uint32_t context, std::optional<Blocks> blocks)
    : GraphBuilder({.page_table_count = max_page_groups}), model_(model),
      architecture_(model.metadata.get<std::string>("general.architecture")),
      keys_(architecture_keys(model)), rotations_(model.metadata) {
    const auto all = parameter<uint32_t>("block_count");
    result_.layer_count =
        blocks ? blocks->count : all - std::min(all, parameter("nextn_predict_layers", 0U));
    first_block_ = blocks ? blocks->first : 0;
    result_.trained_context = parameter<uint32_t>("context_length");
    if (result_.layer_count == 0 || result_.trained_context == 0) {
        throw std::invalid_argument("it declares no layers, or a context of 0");
    }
    context_ = context != 0 ? context : result_.trained_context;
}

void ModelBuilder::check_length(std::string_view key, size_t length, size_t wanted) const {
    if (length != wanted) {
        throw std::invalid_argument(
            fmt::format("{} has {} elements, not {}", prefixed(key), length, wanted));
    }
}

uint32_t ModelBuilder::head_size() const {
    const uint32_t heads = checked_head_count(parameter<uint32_t>("attention.head_count"));
    return checked_head_size(
        parameter("attention.key_length", parameter<uint32_t>("embedding_length") / heads));
}

uint32_t ModelBuilder::local_head_size() const {
    return checked_head_size(parameter("attention.key_length_swa", head_size()));
}

void ModelBuilder::begin_layer(uint32_t layer) {
    result_.node_layers.resize(graph().nodes.size(), layer_);
    layer_ = layer;
}

// ---- Tensors -----------------------------------------------------------------------------------

bool ModelBuilder::has(std::string_view name) const {
    return model_.find_tensor(full_name(name)) != nullptr;
}

const Tensor &ModelBuilder::stored(std::string_view name) const {
    if (const Tensor *found = model_.find_tensor(full_name(name))) {
        return *found;
    }
    throw std::invalid_argument("it lacks the tensor " + full_name(name));
}

std::vector<float> ModelBuilder::floats(std::string_view name, uint64_t count) const {
    const Tensor &found = stored(name);
    if (found.element_count() != count) {
        throw std::invalid_argument(
            fmt::format("{} has {} elements, not {}", found.name, found.element_count(), count));
    }
    std::vector<float> elements(count);
    widened_to_f32(found).read(0, std::as_writable_bytes(std::span(elements)));
    return elements;
}

WeightId ModelBuilder::tensor(std::string_view name) {
    const Tensor &found = stored(name);
    WeightId &id = weights_[&found];
    if (id.index == BP_NONE) {
        id = add_weight(found);
    }
    return id;
}

WeightId ModelBuilder::optional_tensor(std::string_view name) {
    return has(name) ? tensor(name) : WeightId{};
}

WeightId ModelBuilder::float_tensor(std::string_view name) {
    return add_weight(widened_to_f32(stored(name)));
}

WeightId ModelBuilder::flat_tensor(std::string_view name) {
    Tensor flat = widened_to_f32(stored(name));
    flat.shape = {flat.element_count()};
    return add_weight(flat);
}

WeightId ModelBuilder::add_weight(const Tensor &view) {
    const bool is_vector = !view.shape.empty() && view.element_count() == view.shape[0];
    const Tensor offered = is_vector ? widened_to_f32(view) : view;
    const WeightId id = weight(offered.name, weight_info(offered));
    result_.sources.push_back({offered.name, offered.read, offered.mapping});
    return id;
}

WeightId ModelBuilder::add_vector(std::string name, std::vector<float> elements) {
    return add_weight(make_vector(std::move(name), std::move(elements)));
}

ValueId ModelBuilder::token_input(std::string name, uint32_t width, uint32_t lookback,
                                  TokenInput::Fill fill) {
    result_.token_inputs.push_back({name, lookback, std::move(fill)});
    return input(width, BP_ROWS_TOKENS, std::move(name));
}

// ---- Rotated matrices --------------------------------------------------------------------------

// Matrices that read one value share its transform, and so stay fused.
ValueId ModelBuilder::rotated(ValueId x, WeightId matrix, bool inverse) {
    const std::string name = graph().weight_names.at(matrix.index);
    if (!rotations_.has(name)) {
        return x;
    }
    const uint32_t columns = graph().weights[matrix.index].columns;
    if (rotations_.size() == 0 || columns % rotations_.size() != 0) {
        throw std::invalid_argument(fmt::format(
            "prism.hadamard.block_size is {}, which does not divide the {} columns of {}",
            rotations_.size(), columns, name));
    }
    const auto [signs, is_new] = rotation_signs_.try_emplace({columns, width(x)});
    if (is_new && rotations_.has_signs()) {
        signs->second = add_vector(fmt::format("hadamard signs of {}", columns),
                                   rotations_.signs(columns, width(x)));
    }
    if (inverse) {
        return hadamard(x, rotations_.size(), signs->second, true);
    }
    const auto [result, is_first] = rotated_inputs_.try_emplace({x.index, columns});
    if (is_first) {
        result->second = hadamard(x, rotations_.size(), signs->second);
    }
    return result->second;
}

ValueId ModelBuilder::embed(WeightId table) {
    return rotated(GraphBuilder::embed(table), table, true);
}

ValueId ModelBuilder::matmul(ValueId x, WeightId matrix, WeightId bias) {
    return GraphBuilder::matmul(rotated(x, matrix), matrix, bias);
}

ValueId ModelBuilder::expert_matmul(ValueId x, ValueId routing, WeightId experts, WeightId biases) {
    return GraphBuilder::expert_matmul(rotated(x, experts), routing, experts, biases);
}

ValueId ModelBuilder::expert_sum(ValueId x, ValueId routing, WeightId experts, WeightId biases) {
    return GraphBuilder::expert_sum(rotated(x, experts), routing, experts, biases);
}

// ---- Layers ------------------------------------------------------------------------------------

ValueId ModelBuilder::linear(ValueId x, std::string_view name) {
    const WeightId matrix = tensor(fmt::format("{}.weight", name));
    return matmul(x, matrix, optional_tensor(fmt::format("{}.bias", name)));
}

ValueId ModelBuilder::rms_norm(ValueId x, std::string_view name) {
    return rms_norm(x, tensor(fmt::format("{}.weight", name)));
}

ValueId ModelBuilder::rms_norm(ValueId x, WeightId gain) {
    return GraphBuilder::rms_norm(x, gain, parameter<float>("attention.layer_norm_rms_epsilon"));
}

ValueId ModelBuilder::rms_norm_by_groups(ValueId x, std::string_view name, uint32_t group_count) {
    return group_rms_norm(x, flat_tensor(fmt::format("{}.weight", name)),
                          width(x) / std::max(group_count, 1U),
                          parameter<float>("attention.layer_norm_rms_epsilon"));
}

ValueId ModelBuilder::layer_norm(ValueId x, std::string_view name) {
    const WeightId gain = tensor(fmt::format("{}.weight", name));
    return GraphBuilder::layer_norm(x, gain, optional_tensor(fmt::format("{}.bias", name)),
                                    parameter<float>("attention.layer_norm_epsilon"));
}

template <class View>
ValueId ModelBuilder::linear_view(ValueId x, std::string_view name, View view) {
    const Tensor &whole = stored(fmt::format("{}.weight", name));
    const WeightId matrix = add_weight(view(whole));
    result_.row_views[matrix.index] = {whole.name, view};
    const std::string bias = fmt::format("{}.bias", name);
    return matmul(x, matrix, has(bias) ? add_weight(view(stored(bias))) : WeightId{});
}

ValueId ModelBuilder::linear_part(ValueId x, std::string_view name, uint32_t first,
                                  uint32_t count) {
    return linear_view(x, name, [=](const Tensor &whole) {
        Tensor part = row_range(whole, first, count);
        part.name = fmt::format("{}[{}:{}]", whole.name, first, first + count);
        return part;
    });
}

ValueId ModelBuilder::linear_alternate(ValueId x, std::string_view name, uint32_t run,
                                       uint32_t first) {
    return linear_view(x, name,
                       [=](const Tensor &whole) { return alternate_rows(whole, run, first); });
}

ValueId ModelBuilder::linear_ungrouped(ValueId x, std::string_view name,
                                       std::array<uint32_t, 2> runs, uint32_t which) {
    return linear_view(x, name, [=](const Tensor &whole) {
        const uint64_t groups = row_count(whole) / std::max(runs[0] + runs[1], 1U);
        return ungrouped_rows(whole, groups, {runs[0], runs[1]}, which, 1);
    });
}

ValueId ModelBuilder::needed_rows(ValueId x) {
    return layer_ + 1 == layer_count() ? select_rows(x) : x;
}

ValueId ModelBuilder::logits(ValueId x, float soft_cap) {
    const ValueId scores = linear(x, has("output.weight") ? "output" : "token_embd");
    for (const bp_node &node : graph().nodes) {
        if (node.op != BP_OP_EMBED || (node.flags & BP_EMBED_BY_POSITION)) {
            continue;
        }
        if (const uint32_t embedded = graph().weights[node.weights[0]].rows;
            embedded < width(scores)) {
            throw std::invalid_argument(
                fmt::format("it embeds {} tokens but predicts {}", embedded, width(scores)));
        }
    }
    return soft_cap != 0 ? GraphBuilder::soft_cap(scores, soft_cap) : scores;
}

// ---- Attention and caches ----------------------------------------------------------------------

// Returns the current layer's element of a key, if the key holds an array.
template <class T>
std::optional<T> ModelBuilder::layer_element(std::string_view key) const {
    const Value *value = keys_.find_value(prefixed(key));
    if (!value || !value->is_array) {
        return std::nullopt;
    }
    if (value->size() <= layer_) {
        throw std::invalid_argument(fmt::format("{} has {} elements, for {} layers", prefixed(key),
                                                value->size(), layer_count()));
    }
    return keys_.find_array<T>(prefixed(key)).value()[layer_];
}

uint32_t ModelBuilder::layer_parameter(std::string_view key) const {
    const std::optional<uint32_t> element = layer_element<uint32_t>(key);
    return element ? *element : parameter<uint32_t>(key);
}

AttentionShape ModelBuilder::attention_shape() const {
    const uint32_t heads = checked_head_count(parameter<uint32_t>("attention.head_count"));
    std::optional<uint32_t> kv_heads = layer_element<uint32_t>("attention.head_count_kv");
    if (!kv_heads) {
        kv_heads = parameter("attention.head_count_kv", heads);
    }

    std::optional<bool> slides = layer_element<bool>("attention.sliding_window_pattern");
    if (!slides) {
        // The last of each so many layers has no window. With 0, there is no such layer.
        const auto period = parameter("attention.sliding_window_pattern", 0U);
        slides = period == 0 || (layer_ + 1) % period != 0;
    }
    const uint32_t window = *slides ? parameter("attention.sliding_window", 0U) : 0;
    const uint32_t size = window != 0 ? local_head_size() : head_size();
    return {.heads = heads,
            .kv_heads = checked_head_count(*kv_heads),
            .head_size = size,
            .is_local = window != 0,
            .parameters = {
                .scale = parameter("attention.scale", 1 / std::sqrt(static_cast<float>(size))),
                .soft_cap = parameter("attn_logit_softcapping", 0.0f),
                .window = window < context_ ? window : 0}};
}

CacheId ModelBuilder::grouped_cache(const PageGroup &group, bp_cache_info info) {
    std::vector<PageGroup> &groups = result_.page_groups;
    info.page_count = 1;
    info.page_table = static_cast<uint32_t>(std::ranges::find(groups, group) - groups.begin());
    if (info.page_table == groups.size()) {
        groups.push_back(group);
    }
    return cache(info);
}

CacheId ModelBuilder::attention_cache(const AttentionShape &shape) {
    return grouped_cache({.window = shape.parameters.window}, {.kind = BP_CACHE_ATTENTION,
                                                               .type = BP_TYPE_F16,
                                                               .head_count = shape.kv_heads,
                                                               .head_size = shape.head_size});
}

CacheId ModelBuilder::state_cache(uint32_t head_count, uint32_t head_size) {
    return grouped_cache({.kind = BP_CACHE_STATE}, {.kind = BP_CACHE_STATE,
                                                    .type = BP_TYPE_F32,
                                                    .head_count = head_count,
                                                    .head_size = head_size});
}

// Its pages are those of the layers that see everything.
CacheId ModelBuilder::latent_cache(uint32_t row_length) {
    return grouped_cache(
        {},
        {.kind = BP_CACHE_LATENT, .type = BP_TYPE_F16, .head_count = 1, .head_size = row_length});
}

ValueId ModelBuilder::self_attention(ValueId q, ValueId k, ValueId v, const AttentionShape &shape) {
    return attention(q, k, v, attention_cache(shape), shape.parameters);
}

// ---- The result --------------------------------------------------------------------------------

// Some converters take a factor out of a matrix, and store it as NAME.scale.
void ModelBuilder::refuse_unused_scales() const {
    for (const Tensor &tensor : model_.tensors) {
        if (tensor.name.ends_with(".scale") && !weights_.contains(&tensor) &&
            (tensor.name.starts_with("blk.") || tensor.name == "output.scale")) {
            throw std::invalid_argument(
                fmt::format("it has the tensor {}, and factors beside a matrix are not supported; "
                            "use a file of another weight type",
                            tensor.name));
        }
    }
}

void ModelBuilder::replace_in_short_texts(uint32_t max_length, WeightId weight,
                                          WeightId replacement) {
    result_.short_context = max_length;
    short_replacement_ = {weight, replacement};
}

void ModelBuilder::output_predictions(ValueId logits, uint32_t candidate_count) {
    output(logits, logits_port);
    output(top_k(logits, std::min(candidate_count, width(logits))), top_k_port);
    output(sample(logits), sample_port);
}

ModelGraph ModelBuilder::finish(ValueId logits, uint32_t candidate_count) {
    output_predictions(logits, candidate_count);
    return finish_graph();
}

ModelGraph ModelBuilder::finish_graph() {
    refuse_unused_scales();
    result_.node_layers.resize(graph().nodes.size(), layer_);
    if (result_.short_context != 0) {
        copy_first_subgraph(short_replacement_.first, short_replacement_.second);
        std::ranges::copy(std::vector(result_.node_layers),
                          std::back_inserter(result_.node_layers));
    }
    result_.graph = GraphBuilder::finish();
    for (const bp_node &node : result_.graph.nodes) {
        if (node.op == BP_OP_HEAD_MATMUL &&
            rotations_.has(result_.graph.weight_names[node.weights[0]])) {
            throw std::invalid_argument(
                fmt::format("prism.hadamard.weight_names has {}, and the matrices of heads cannot "
                            "be rotated; use another file of the model",
                            result_.graph.weight_names[node.weights[0]]));
        }
        if (node.op == BP_OP_EMBED && (node.flags & BP_EMBED_BY_POSITION)) {
            result_.can_exceed_context = false;
            result_.trained_context =
                std::min(result_.trained_context, result_.graph.weights[node.weights[0]].rows);
        }
    }
    return std::move(result_);
}

std::string ModelBuilder::prefixed(std::string_view key) const {
    return fmt::format("{}.{}", architecture_, key);
}

std::string ModelBuilder::full_name(std::string_view name) const {
    return name.starts_with('.') ? fmt::format("blk.{}{}", first_block_ + layer_, name)
                                 : std::string(name);
}

} // namespace backplane
