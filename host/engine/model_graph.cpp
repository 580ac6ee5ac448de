#include "model_graph.hpp"

#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "architectures/architectures.hpp"
#include "backplane/decode.h"

namespace backplane {
namespace {

std::vector<float> read_floats(const Tensor &tensor) {
    std::vector<std::byte> bytes(tensor.byte_count());
    tensor.read(0, bytes);
    std::vector<float> elements(tensor.element_count());
    bp_decode(tensor.type, bytes.data(), elements.size(), elements.data());
    return elements;
}

bp_weight_info matrix_info(const Tensor &tensor) {
    const uint64_t rows = tensor.shape.size() > 1 ? tensor.shape[1] : 1;
    constexpr uint64_t longest_side = 1 << 24; // the most that top-k can index
    if (tensor.shape.empty() || tensor.shape[0] * rows != tensor.element_count() ||
        tensor.element_count() == 0 || std::max(tensor.shape[0], rows) > longest_side) {
        throw std::invalid_argument(
            fmt::format("tensor {} has the shape [{}], not that of a matrix with sides up to {}",
                        tensor.name, fmt::join(tensor.shape, ", "), longest_side));
    }
    return {.type = tensor.type,
            .columns = static_cast<uint32_t>(tensor.shape[0]),
            .rows = static_cast<uint32_t>(rows),
            .depth = 1};
}

} // namespace

ModelGraph build_model_graph(const Model &model, uint32_t candidate_count, uint32_t /*context*/) {
    try {
        const Architecture architecture =
            find_architecture(model.metadata.get<std::string>("general.architecture"));
        if (model.tensors.empty()) {
            throw std::invalid_argument("it holds only a vocabulary, and no weights");
        }
        ModelBuilder builder(model);
        const ValueId logits = architecture(builder);
        return builder.finish(logits, candidate_count);
    } catch (const std::invalid_argument &error) {
        throw std::runtime_error(
            fmt::format("cannot run {}: {}", model.path.string(), error.what()));
    }
}

ModelBuilder::ModelBuilder(const Model &model)
    : model_(model), architecture_(model.metadata.get<std::string>("general.architecture")) {
    result_.layer_count = parameter<uint32_t>("block_count");
    result_.trained_context = parameter<uint32_t>("context_length");
    if (result_.layer_count == 0 || result_.trained_context == 0) {
        throw std::invalid_argument("it declares no layers, or a context of 0");
    }
}

AttentionShape ModelBuilder::attention_shape() const {
    const auto heads = parameter<uint32_t>("attention.head_count");
    const auto kv_heads = parameter("attention.head_count_kv", heads);
    if (heads == 0 || kv_heads == 0) {
        throw std::invalid_argument("it declares 0 attention heads");
    }
    const auto width = parameter<uint32_t>("embedding_length");
    const auto head_size = parameter("attention.key_length", width / heads);
    if (head_size == 0 || head_size > 4096) {
        throw std::invalid_argument(
            fmt::format("it declares heads of size {}, and the limit is 1 to 4096", head_size));
    }
    return {heads, kv_heads, head_size};
}

void ModelBuilder::begin_layer(uint32_t layer) {
    result_.node_layers.resize(graph().nodes.size(), layer_);
    layer_ = layer;
}

WeightId ModelBuilder::tensor(std::string_view name) {
    const Tensor &found = require(name);
    WeightId &id = weights_[&found];
    if (id.index == BP_NONE) {
        const bp_weight_info info = matrix_info(found);
        id = info.rows == 1 && info.type != BP_TYPE_F32
                 ? add_vector(found.name, read_floats(found))
                 : add_weight(info, {found.name, found.read, found.mapping});
    }
    return id;
}

WeightId ModelBuilder::optional_tensor(std::string_view name) {
    return find(name) ? tensor(name) : WeightId{};
}

ValueId ModelBuilder::linear(ValueId x, std::string_view name) {
    const WeightId matrix = tensor(fmt::format("{}.weight", name));
    return matmul(x, matrix, optional_tensor(fmt::format("{}.bias", name)));
}

ValueId ModelBuilder::rms_norm(ValueId x, std::string_view name, float epsilon) {
    return GraphBuilder::rms_norm(x, tensor(fmt::format("{}.weight", name)), epsilon);
}

ValueId ModelBuilder::layer_norm(ValueId x, std::string_view name, float epsilon) {
    const WeightId gain = tensor(fmt::format("{}.weight", name));
    return GraphBuilder::layer_norm(x, gain, optional_tensor(fmt::format("{}.bias", name)),
                                    epsilon);
}

ValueId ModelBuilder::linear_part(ValueId x, std::string_view name, uint32_t first,
                                  uint32_t count) {
    const Tensor &whole = require(fmt::format("{}.weight", name));
    const Tensor *whole_bias = find(fmt::format("{}.bias", name));
    bp_weight_info info = matrix_info(whole);
    const uint64_t end = uint64_t{first} + count;
    if (end > info.rows || (whole_bias && whole_bias->element_count() != info.rows)) {
        throw std::invalid_argument(
            fmt::format("tensor {} and its bias need {} rows or more", whole.name, end));
    }
    info.rows = count;

    const uint64_t skipped = first * bp_row_bytes(info.type, info.columns);
    const auto read = [read = whole.read, skipped](uint64_t offset, std::span<std::byte> to) {
        read(skipped + offset, to);
    };
    const WeightId matrix =
        add_weight(info, {fmt::format("{}[{}:{}]", whole.name, first, end), read,
                          whole.mapping ? whole.mapping + skipped : nullptr});
    if (!whole_bias) {
        return matmul(x, matrix);
    }
    const std::vector<float> biases = read_floats(*whole_bias);
    return matmul(x, matrix,
                  add_vector(whole_bias->name, {biases.data() + first, biases.data() + end}));
}

ValueId ModelBuilder::logits(ValueId x) {
    const ValueId scores = linear(x, find("output.weight") ? "output" : "token_embd");
    const uint32_t embedded = matrix_info(require("token_embd.weight")).rows;
    if (width(scores) != embedded) {
        throw std::invalid_argument(
            fmt::format("it embeds {} tokens but predicts {}", embedded, width(scores)));
    }
    return scores;
}

WeightId ModelBuilder::rope_frequencies(uint32_t head_size) {
    const auto scaling = parameter<std::string>("rope.scaling.type", "linear");
    if (scaling != "linear" && scaling != "none") {
        throw std::invalid_argument(fmt::format("RoPE scaling '{}' is not supported", scaling));
    }
    const float factor = parameter("rope.scaling.factor", parameter("rope.scale_linear", 0.0f));
    const double stretch = scaling == "linear" && factor != 0 ? factor : 1;
    const double base = parameter("rope.freq_base", 10000.0f);
    const uint32_t rotated = parameter("rope.dimension_count", head_size);
    if (rotated < 2 || rotated > head_size || !(base > 0)) {
        throw std::invalid_argument(fmt::format("RoPE cannot turn {} of {} elements with base {}",
                                                rotated, head_size, base));
    }

    const Tensor *stored = find("rope_freqs.weight");
    if (stored && stored->element_count() != rotated / 2) {
        throw std::invalid_argument(fmt::format("rope_freqs.weight has {} elements, not {}",
                                                stored->element_count(), rotated / 2));
    }
    std::vector<float> table = stored ? read_floats(*stored) : std::vector(rotated / 2, 1.0f);
    for (uint32_t pair = 0; pair < table.size(); ++pair) {
        const double divisor = table[pair] * stretch;
        table[pair] = static_cast<float>(std::pow(base, -2.0 * pair / rotated) / divisor);
    }
    return add_vector("RoPE frequencies", std::move(table));
}

ValueId ModelBuilder::self_attention(ValueId q, ValueId k, ValueId v, const AttentionShape &shape) {
    const CacheId memory = cache({.kind = BP_CACHE_ATTENTION,
                                  .type = BP_TYPE_F16,
                                  .head_count = shape.kv_heads,
                                  .head_size = shape.head_size,
                                  .page_count = 1});
    return attention(q, k, v, memory,
                     {.scale = 1 / std::sqrt(static_cast<float>(shape.head_size))});
}

ModelGraph ModelBuilder::finish(ValueId logits, uint32_t candidate_count) {
    result_.logits = logits;
    result_.page_groups = {{}};
    result_.candidates = top_k(logits, std::min(candidate_count, width(logits)));
    result_.node_layers.resize(graph().nodes.size(), layer_);
    result_.graph = GraphBuilder::finish();
    for (const bp_node &node : result_.graph.nodes) {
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

const Tensor *ModelBuilder::find(std::string_view name) const {
    return model_.find_tensor(full_name(name));
}

std::string ModelBuilder::full_name(std::string_view name) const {
    return name.starts_with('.') ? fmt::format("blk.{}{}", layer_, name) : std::string(name);
}

const Tensor &ModelBuilder::require(std::string_view name) const {
    if (const Tensor *found = find(name)) {
        return *found;
    }
    throw std::invalid_argument("it lacks the tensor " + full_name(name));
}

WeightId ModelBuilder::add_weight(const bp_weight_info &info, WeightSource source) {
    const WeightId id = weight(source.name, info);
    result_.sources.push_back(std::move(source));
    return id;
}

WeightId ModelBuilder::add_vector(std::string name, std::vector<float> elements) {
    const bp_weight_info info{.type = BP_TYPE_F32,
                              .columns = static_cast<uint32_t>(elements.size()),
                              .rows = 1,
                              .depth = 1};
    auto read = [kept = std::move(elements)](uint64_t offset, std::span<std::byte> to) {
        std::memcpy(to.data(), std::as_bytes(std::span(kept)).data() + offset, to.size());
    };
    return add_weight(info, {std::move(name), std::move(read)});
}

} // namespace backplane
