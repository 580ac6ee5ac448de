// BERT (Devlin et al., 2019): learned positions, attention both ways, a GELU feed-forward network,
// and layer norm after each block. RoBERTa (Liu et al., 2019) and XLM-RoBERTa differ only in their
// files. Nomic's BERT (Nussbaum et al., 2024) has rotary positions and SwiGLU.
#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "../embedder_graph.hpp"
#include "architectures.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// Returns `row` for each token, plus its position's row of `table` if there is one: [T, D].
ValueId row_by_position(ModelBuilder &g, std::vector<float> row, std::optional<Tensor> table) {
    const uint64_t width = row.size();
    uint64_t count = std::min(g.context(), g.parameter<uint32_t>("context_length"));
    if (table) {
        if (table->shape.size() != 2 || table->shape[0] != width) {
            throw std::invalid_argument(
                fmt::format("{} does not have rows of {} elements", table->name, width));
        }
        count = std::min(count, table->shape[1]);
        table = widened_to_f32(*std::move(table));
    }
    const auto read = [=](uint64_t first, uint64_t rows, std::byte *out) {
        std::vector<float> sums(rows * width);
        if (table) {
            table->read(first * width * sizeof(float), std::as_writable_bytes(std::span(sums)));
        }
        for (size_t i = 0; i < sums.size(); ++i) {
            sums[i] += row[i % width];
        }
        std::memcpy(out, sums.data(), sums.size() * sizeof(float));
    };
    const Tensor sums{.name = "positions and token types", .shape = {width, count}};
    return g.embed_positions(g.add_weight(computed(sums, width * sizeof(float), read)));
}

// Every token is of the first type, but for a reranker's second text. So the embedding of that type
// joins those of the positions.
ValueId bert_embeddings(ModelBuilder &g, bool has_positions) {
    ValueId x = g.embed(g.tensor("token_embd.weight")); // [T, D]
    const size_t width = g.width(x);
    std::vector<float> types(width);
    if (g.has("token_types.weight")) {
        const uint64_t count = g.stored("token_types.weight").element_count() / width;
        types = g.floats("token_types.weight", std::max<uint64_t>(count, 1) * width);
    }
    const auto type = [&](size_t index) { return std::span(types).subspan(index * width, width); };
    x = g.add(x, row_by_position(g, {type(0).begin(), type(0).end()},
                                 has_positions ? std::optional(g.stored("position_embd.weight"))
                                               : std::nullopt));
    if (types.size() > width && g.has("cls.output.weight")) {
        std::vector<float> change(width);
        std::ranges::transform(type(1), type(0), change.begin(), std::minus<>());
        const ValueId is_second = g.input(1, BP_ROWS_TOKENS, segment_port); // [T, 1]
        x = g.add(x, g.scale_rows(row_by_position(g, std::move(change), {}), is_second));
    }
    return g.layer_norm(x, "token_embd_norm");
}

// With `rope` it is Nomic's.
ValueId bert_like(ModelBuilder &g, const Rope *rope) {
    const uint32_t gelu = g.parameter<std::string>("hidden_activation", "gelu") == "gelu"
                              ? BP_ACTIVATION_GELU
                              : BP_ACTIVATION_GELU_TANH;
    ValueId x = bert_embeddings(g, !rope); // [T, D]
    for (uint32_t layer = 0; layer < g.layer_count(); ++layer) {
        g.begin_layer(layer);

        ValueId h = g.needed_rows(attend(g, x, {.rope = rope})); // [T, H*d]
        x = g.needed_rows(x);
        x = g.layer_norm(g.add(x, g.linear(h, ".attn_output")), ".attn_output_norm"); // [T, D]

        h = rope ? gated_network(g, x, BP_ACTIVATION_SILU)
                 : g.linear(g.activation(g.linear(x, ".ffn_up"), gelu), ".ffn_down"); // [T, D]
        x = g.layer_norm(g.add(x, h), ".layer_output_norm");                          // [T, D]
    }

    g.begin_output();
    return x;
}

} // namespace

ValueId bert(ModelBuilder &g) {
    return bert_like(g, nullptr);
}

ValueId nomic_bert(ModelBuilder &g) {
    const Rope rope = model_rope(g, BP_ROPE_HALVES);
    return bert_like(g, &rope);
}

} // namespace backplane
