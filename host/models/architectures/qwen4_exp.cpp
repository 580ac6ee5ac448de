// Qwen3.8-Flash-Next: the blocks of Qwen 3.5 on C residual streams. Each block reads a gated mean
// of the streams, and adds its result to each by a factor between 0 and 2. Attention sees only the
// blocks of positions that an indexer chooses, and one layer adds embeddings of n-grams.
//
// Only norms read the streams. So x is half of them, the norms' epsilon is a quarter, and the
// factor of a block's result is a plain sigmoid.
#include <cmath>

#include <fmt/core.h>

#include "architectures.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

WeightId add_matrix(ModelBuilder &g, std::string name, uint32_t columns, std::vector<float> all) {
    Tensor matrix = make_vector(std::move(name), std::move(all));
    matrix.shape = {columns, matrix.shape[0] / columns};
    return g.add_weight(matrix);
}

// Normalizes each stream, and multiplies it by `factor`.
ValueId norm_of_streams(ModelBuilder &g, ValueId x, const std::string &name, float factor = 1) {
    std::vector<float> gains = g.floats(name + ".weight", g.width(x));
    std::ranges::for_each(gains, [=](float &gain) { gain *= factor; });
    return g.group_rms_norm(x, g.add_vector(g.stored(name + ".weight").name, std::move(gains)),
                            g.width(x) / stream_count(g),
                            g.parameter<float>("attention.layer_norm_rms_epsilon") / 4);
}

struct Connection {
    ValueId input;   // [T, D], of the block
    ValueId factors; // [T, C], of its result in each stream
};

// The model divides the products of both matrices by C. Here the norm does, so that each
// activation joins its matmul.
Connection connect(ModelBuilder &g, ValueId x, const std::string &name) {
    const uint32_t count = stream_count(g);
    x = norm_of_streams(g, x, name + "_norm", 1.0f / static_cast<float>(count)); // [T, C*D]
    const ValueId factors = name.starts_with('.') // No block follows the last connection.
                                ? g.activation(g.linear(x, name + "_inject"), BP_ACTIVATION_SIGMOID)
                                : ValueId{};
    ValueId gates = g.activation(g.linear(x, name + "_down"), BP_ACTIVATION_SILU);
    gates = g.activation(g.linear(gates, name + "_up"), BP_ACTIVATION_SIGMOID); // [T, C*D]
    return {g.scale(g.mix_streams(x, gates, count), static_cast<float>(count)), factors};
}

// Each stream takes as much of the n-grams' value as it agrees with their key.
ValueId add_ngrams(ModelBuilder &g, ValueId x) {
    const uint32_t count = stream_count(g);
    const uint32_t width = g.width(x) / count;
    const ValueId ngrams = embed_ngrams(g);
    const ValueId value = g.linear(ngrams, ".ple_value"); // [T, D]
    ValueId h = g.rms_norm_by_groups(g.linear(ngrams, ".ple_key"), ".ple_norm_key", count);
    h = g.multiply(h, norm_of_streams(g, x, ".ple_norm_query")); // [T, C*D]

    std::vector<float> sums(size_t{count} * g.width(x));
    for (size_t stream = 0; stream < count; ++stream) {
        std::fill_n(&sums[stream * (g.width(x) + width)], width,
                    1 / std::sqrt(static_cast<float>(width)));
    }
    h = g.matmul(h, add_matrix(g, "sums of the streams", g.width(x), std::move(sums))); // [T, C]
    h = g.spread_streams(value, g.activation(h, BP_ACTIVATION_SIGMOID_ROOT));           // [T, C*D]

    const auto dilation = g.parameter<uint32_t>("ple.ngram_size");
    const CacheId recent =
        g.state_cache((g.parameter<uint32_t>("ple.conv_kernel") - 1) * dilation, g.width(x));
    const ValueId convolved = g.causal_convolution(
        g.rms_norm_by_groups(h, ".ple_norm_conv", count), g.float_tensor(".ple_conv1d.weight"),
        recent, {.function = BP_ACTIVATION_SILU, .dilation = dilation});
    return g.add(x, g.scale(g.add(h, convolved), 0.5f));
}

// A block's key is the mean of those of its tokens, and RoPE turns it as its first token.
class Indexer {
public:
    ValueId choose(ModelBuilder &g, ValueId x, Rope rope) {
        const uint32_t size = g.layer_parameter("attention.compress_ratios");
        const auto budget = g.parameter<uint32_t>("attention.indexer.top_k");
        if (size == 0 || g.context() <= budget) {
            return {};
        }
        ValueId k = g.linear(x, ".indexer.k_proj"); // [T, i]
        const ValueId q =
            g.rms_norm(g.linear(x, ".indexer.q_proj"), ".indexer.q_norm"); // [T, Hi*i]
        rope.parameters.head_size = g.width(k);
        const ValueId queries = rope(g, q);

        if (size < 2 || size > BP_MAX_TAPS) {
            throw std::invalid_argument(
                fmt::format("its indexer has blocks of {} tokens, and the limit is 2 to {}", size,
                            BP_MAX_TAPS));
        }
        const std::vector taps(size_t{size} * g.width(k), 1.0f / static_cast<float>(size));
        k = g.causal_convolution(k, add_matrix(g, "mean of a block", size, taps),
                                 g.state_cache(size - 1, g.width(k)), {});
        rope.parameters.coordinates = block_starts(g, size);
        rope.parameters.axes = g.add_vector(
            "RoPE axes", std::vector<float>(g.graph().weights[rope.frequencies.index].columns));
        k = rope(g, g.rms_norm(k, ".indexer.k_norm"));
        return g.choose_blocks(queries, k, g.latent_cache(g.width(k)), size, budget / size);
    }

private:
    // Returns the first position of each token's block: [T, 1].
    ValueId block_starts(ModelBuilder &g, uint32_t size) {
        ValueId &starts = starts_by_size_[size];
        if (starts.index == BP_NONE) {
            starts = g.token_input(fmt::format("starts_of_{}", size), 1, 0,
                                   [size](auto, uint32_t position, std::span<float> row) {
                                       row[0] = static_cast<float>(position - position % size);
                                   });
        }
        return starts;
    }

    std::map<uint32_t, ValueId> starts_by_size_;
};

} // namespace

uint32_t stream_count(const ModelBuilder &g) {
    const auto count = g.parameter<uint32_t>("hyper_connection.count");
    if (count == 0 || count > 64) {
        throw std::invalid_argument(
            fmt::format("it declares {} residual streams, and the limit is 1 to 64", count));
    }
    return count;
}

ValueId qwen4_exp(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);
    Indexer indexer;

    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    const auto fill_halves = [](auto, uint32_t, std::span<float> row) {
        std::ranges::fill(row, 0.5f);
    };
    if (!g.has(".nextn.eh_proj.weight")) { // A draft head's input is streams already.
        x = g.spread_streams(x,
                             g.token_input("halves", stream_count(g), 0, fill_halves)); // [T, C*D]
    }
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);
        const bool is_recurrent = g.has(".ssm_a");
        x = g.has(".ple_key.weight") ? add_ngrams(g, x) : x;

        const auto [mixed, factors] = connect(g, x, ".hc_attn");
        ValueId h = is_recurrent ? gated_delta_net(g, mixed)
                                 : gated_attention(g, mixed, rope, indexer.choose(g, mixed, rope));
        h = g.linear(g.needed_rows(h), is_recurrent ? ".ssm_out" : ".attn_output"); // [T, D]
        x = g.needed_rows(x);
        x = g.spread_streams(h, g.needed_rows(factors), x); // [T, C*D]

        const Connection second = connect(g, x, ".hc_ffn");
        x = g.spread_streams(experts_with_gated_shared(g, second.input), second.factors, x);
    }

    g.begin_output();
    return g.logits(connect(g, x, "output_hc").input); // [S, V]
}

} // namespace backplane
