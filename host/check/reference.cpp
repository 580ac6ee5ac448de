#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/decode.h"
#include "backplane/helpers.h"
#include "reference_layers.hpp"
#include "reference_sampling.hpp"

namespace backplane::check {
namespace {

template <typename Function>
Matrix each_element(Matrix x, Function function) {
    std::ranges::transform(x.elements, x.elements.begin(), function);
    return x;
}

template <typename Function>
Matrix each_pair(Matrix a, const Matrix &b, Function function) {
    std::ranges::transform(a.elements, b.elements, a.elements.begin(), function);
    return a;
}

template <typename Index>
Matrix gather_rows(const Matrix &x, const Index *indices, size_t count) {
    Matrix y(count, x.width);
    for (size_t r = 0; r < count; ++r) {
        std::ranges::copy(x.row(indices[r]), y.row(r).begin());
    }
    return y;
}

Matrix slice(const Matrix &x, size_t offset, size_t width) {
    Matrix y(x.rows, width);
    for (size_t r = 0; r < x.rows; ++r) {
        std::ranges::copy(x.row(r).subspan(offset, width), y.row(r).begin());
    }
    return y;
}

// An RMS norm is a layer norm that takes the mean to be zero.
Matrix norm(Matrix x, Row gain, Row bias, const bp_node &node) {
    const auto [epsilon, group_size] = node.parameters.norm;
    const size_t size = node.flags & BP_NORM_BY_GROUPS ? group_size : gain.size();
    const auto length = static_cast<double>(size);
    for (size_t start = 0; start < x.elements.size(); start += size) {
        const std::span run(&x.elements[start], size);
        const double mean =
            node.op == BP_OP_LAYER_NORM ? std::reduce(run.begin(), run.end()) / length : 0;
        for (double &element : run) {
            element -= mean;
        }
        const double deviation = std::sqrt(dot(run, run) / length + epsilon);
        for (size_t i = 0; i < run.size(); ++i) {
            run[i] =
                run[i] / deviation * gain[start % gain.size() + i] + (bias.empty() ? 0 : bias[i]);
        }
    }
    return x;
}

Matrix matmul(const Matrix &x, const Matrix &weight, Row bias) {
    Matrix y(x.rows, weight.rows);
    for (size_t i = 0; i < weight.rows; ++i) {
        for (size_t r = 0; r < x.rows; ++r) {
            y.row(r)[i] = dot(weight.row(i), x.row(r)) + (bias.empty() ? 0 : bias[i]);
        }
    }
    return y;
}

// `place_of(row, pair)` is the position, or the coordinate that stands for it.
template <typename PlaceOf>
Matrix rope(Matrix x, Row frequencies, const bp_node &node, PlaceOf place_of) {
    const auto [head_size, pairing, scale] = node.parameters.rope;
    const bool adjacent = pairing == BP_ROPE_ADJACENT;
    for (size_t r = 0; r < x.rows; ++r) {
        for (size_t i = 0; i < frequencies.size(); ++i) {
            const double angle = static_cast<float>(place_of(r, i) * frequencies[i]);
            const double cosine = scale * std::cos(angle);
            const double sine = scale * std::sin(angle);
            for (size_t head = 0; head < x.width; head += head_size) {
                double &a = x.row(r)[head + (adjacent ? 2 * i : i)];
                double &b = x.row(r)[head + (adjacent ? 2 * i + 1 : i + frequencies.size())];
                std::tie(a, b) = std::pair(a * cosine - b * sine, a * sine + b * cosine);
            }
        }
    }
    return x;
}

Matrix pool_rows(const Matrix &x, const bp_node &node, const bp_step &step) {
    const auto [kind, count] = node.parameters.pool;
    Matrix y(step.selected_count, kind == BP_POOL_JOIN ? count * x.width : x.width);
    for (size_t r = 0; r < y.rows; ++r) {
        const size_t first = step.selected[r];
        const size_t rows = count != 0 ? count : sequence_end(step, first) - first;
        for (size_t i = 0; i < rows * x.width; ++i) {
            const double element = x.elements.at(first * x.width + i);
            y.row(r)[i % y.width] +=
                kind == BP_POOL_JOIN ? element : element / static_cast<double>(rows);
        }
    }
    return y;
}

// H of twice the size is [[H, H], [H, -H]] / sqrt(2).
void transform_run(std::span<double> run) {
    if (const size_t half = run.size() / 2; half > 0) {
        transform_run(run.first(half));
        transform_run(run.last(half));
        for (size_t i = 0; i < half; ++i) {
            const double a = run[i] / std::numbers::sqrt2;
            const double b = run[half + i] / std::numbers::sqrt2;
            run[i] = a + b;
            run[half + i] = a - b;
        }
    }
}

Matrix hadamard(Matrix x, Row signs, const bp_node &node) {
    const auto apply_signs = [&] {
        for (size_t i = 0; i < x.elements.size() && !signs.empty(); ++i) {
            x.elements[i] *= signs[i % x.width];
        }
    };
    const bool inverse = (node.flags & BP_HADAMARD_INVERSE) != 0;
    if (!inverse) {
        apply_signs();
    }
    for (size_t start = 0; start < x.elements.size(); start += node.parameters.hadamard.size) {
        transform_run({&x.elements[start], node.parameters.hadamard.size});
    }
    if (inverse) {
        apply_signs();
    }
    return x;
}

// `matrices` has those of all heads, one below the other.
Matrix head_matmul(const Matrix &x, const Matrix &matrices) {
    const size_t head_rows = matrices.rows / (x.width / matrices.width);
    Matrix y(x.rows, matrices.rows);
    for (size_t i = 0; i < matrices.rows; ++i) {
        for (size_t r = 0; r < x.rows; ++r) {
            y.row(r)[i] = dot(matrices.row(i),
                              x.row(r).subspan(i / head_rows * matrices.width, matrices.width));
        }
    }
    return y;
}

Matrix mix_streams(const Matrix &streams, const Matrix &factors, size_t width) {
    const size_t count = streams.width / width;
    Matrix y(streams.rows, width);
    for (size_t r = 0; r < y.rows; ++r) {
        for (size_t i = 0; i < streams.width; ++i) {
            y.row(r)[i % width] +=
                streams.row(r)[i] * factors.row(r)[i] / static_cast<double>(count);
        }
    }
    return y;
}

Matrix spread_streams(const Matrix &x, const Matrix &factors, const Matrix *streams) {
    Matrix y = streams ? *streams : Matrix(x.rows, x.width * factors.width);
    for (size_t r = 0; r < y.rows; ++r) {
        for (size_t i = 0; i < y.width; ++i) {
            y.row(r)[i] += x.row(r)[i % x.width] * factors.row(r)[i / x.width];
        }
    }
    return y;
}

Matrix scale_rows(Matrix x, const Matrix &factors) {
    for (size_t i = 0; i < x.elements.size(); ++i) {
        x.elements[i] *= factors.elements[i / x.width];
    }
    return x;
}

double clamped_gated_activation(double gate, double up, double limit, double slope) {
    gate = std::min(gate, limit);
    return gate * sigmoid(slope * gate) * (std::clamp(up, -limit, limit) + 1);
}

Matrix top_k(const Matrix &x, size_t k) {
    Matrix y(x.rows, 2 * k + 1);
    for (size_t r = 0; r < x.rows; ++r) {
        const Row row = x.row(r);
        const std::vector<uint32_t> order = best_indices(row, k);
        for (size_t i = 0; i < k; ++i) {
            y.row(r)[i] = order[i];
            y.row(r)[k + i] = row[order[i]];
        }
        y.row(r)[2 * k] = log_sum_exp(row);
    }
    return y;
}

} // namespace

void Reference::set_weight(uint32_t index, const bp_weight_info &info,
                           std::span<const std::byte> bytes) {
    Matrix &weight = weights_[index] = Matrix(size_t{info.rows} * info.depth, info.columns);
    const uint64_t row_bytes = bp_row_bytes(info.type, info.columns);
    std::vector<float> decoded(info.columns);
    for (size_t r = 0; r < weight.rows; ++r) {
        bp_decode(info.type, &bytes[r * row_bytes], info.columns, decoded.data());
        std::ranges::copy(decoded, weight.row(r).begin());
    }
}

void Reference::copy_page(uint32_t cache, uint32_t from, uint32_t to) {
    caches_[cache][to] = caches_[cache][from];
    states_[cache][to] = states_[cache][from];
}

std::vector<Matrix> Reference::run(const Graph &graph, const bp_step &step,
                                   std::span<const bp_sampling> sampling) {
    std::vector<Matrix> values(graph.values.size());
    for (size_t port = 0; port < graph.inputs.size(); ++port) {
        const bp_value &shape = graph.values[graph.inputs[port]];
        Matrix &x = values[graph.inputs[port]] = Matrix(bp_row_count(&shape, &step), shape.width);
        std::copy_n(step.inputs[port], x.elements.size(), x.elements.begin());
    }

    const auto compute = [&](const bp_node &node) {
        const bp_parameters &p = node.parameters;
        const auto x = [&](int slot) -> const Matrix & { return values.at(node.inputs[slot]); };
        const auto w = [&](int slot) { return optional_vector(node.weights[slot]); };
        const auto experts = [&] {
            return Experts{weights_.at(node.weights[0]), graph.weights[node.weights[0]].rows, w(1)};
        };
        const auto state_of = [&](size_t token) { return state(graph, node, step, token); };
        const AttentionContext context{node, step, values,
                                       [&](size_t token, uint32_t position) -> CacheSlot & {
                                           return slot(graph, node.cache, step, token, position);
                                       }};
        switch (node.op) {
        case BP_OP_EMBED:
            if (node.flags & BP_EMBED_BY_INPUT) {
                const std::vector<uint32_t> rows(x(0).elements.begin(), x(0).elements.end());
                return gather_rows(weights_.at(node.weights[0]), rows.data(), step.token_count);
            }
            return node.flags & BP_EMBED_BY_POSITION
                       ? gather_rows(weights_.at(node.weights[0]), step.positions, step.token_count)
                       : gather_rows(weights_.at(node.weights[0]), step.tokens, step.token_count);
        case BP_OP_SELECT_ROWS:
            return gather_rows(x(0), step.selected, step.selected_count);
        case BP_OP_SLICE:
            return slice(x(0), p.slice.offset, graph.values[node.output].width);
        case BP_OP_ADD:
            return each_pair(x(0), x(1), std::plus());
        case BP_OP_MULTIPLY:
            return each_pair(x(0), x(1), std::multiplies());
        case BP_OP_SCALE:
            return each_element(x(0), [&](double a) { return a * p.scale.factor; });
        case BP_OP_SOFT_CAP:
            return each_element(x(0), [&](double a) { return soft_cap(a, p.soft_cap.limit); });
        case BP_OP_RMS_NORM:
        case BP_OP_LAYER_NORM:
            return norm(x(0), w(0), w(1), node);
        case BP_OP_MATMUL:
            return matmul(x(0), weights_.at(node.weights[0]), w(1));
        case BP_OP_ACTIVATION:
            return each_element(x(0), [&](double a) { return activate(p.activation.function, a); });
        case BP_OP_GATED_ACTIVATION:
            return each_pair(x(0), x(1), [&](double gate, double up) {
                return activate(p.activation.function, gate) * up;
            });
        case BP_OP_ROPE:
            return rope(x(0), w(0), node, [&](size_t r, size_t pair) -> double {
                return node.flags & BP_ROPE_BY_COORDINATES
                           ? x(1).row(r)[static_cast<size_t>(w(1)[pair])]
                           : step.positions[r];
            });
        case BP_OP_ATTENTION:
            return attention(context, graph.caches[node.cache], w(0));
        case BP_OP_TOP_K:
            return top_k(x(0), p.top_k.count);
        case BP_OP_SCALE_ROWS:
            return scale_rows(x(0), x(1));
        case BP_OP_CLAMPED_GATED_ACTIVATION:
            return each_pair(x(0), x(1), [&](double gate, double up) {
                return clamped_gated_activation(gate, up, p.clamped.limit, p.clamped.slope);
            });
        case BP_OP_ROUTE_EXPERTS:
            return route_experts(x(0), w(0), w(1), node);
        case BP_OP_EXPERT_MATMUL:
            return expert_matmul(x(0), x(1), experts());
        case BP_OP_EXPERT_SUM:
            return expert_sum(x(0), x(1), experts());
        case BP_OP_CAUSAL_CONVOLUTION:
            return causal_convolution(x(0), weights_.at(node.weights[0]), w(1), node, state_of);
        case BP_OP_GATED_DELTA_RULE:
            return gated_delta_rule(x(0), {x(1), x(2), w(0), w(1)}, node, state_of);
        case BP_OP_SAMPLE:
            return sample(x(0), sampling);
        case BP_OP_ENCODER_ATTENTION:
            return encoder_attention(context);
        case BP_OP_POOL_ROWS:
            return pool_rows(x(0), node, step);
        case BP_OP_CLAMP:
            return each_element(
                x(0), [&](double a) { return std::clamp<double>(a, p.clamp.low, p.clamp.high); });
        case BP_OP_HADAMARD:
            return hadamard(x(0), w(0), node);
        case BP_OP_HEAD_MATMUL:
            return head_matmul(x(0), weights_.at(node.weights[0]));
        case BP_OP_LATENT_ATTENTION:
            return latent_attention(context);
        case BP_OP_SELECTIVE_SCAN:
            return selective_scan(x(0), {x(1), w(0), w(1), w(2)}, node, state_of);
        case BP_OP_CHOOSE_BLOCKS:
            return choose_blocks(block_scores_[node.output] = score_blocks(context),
                                 p.blocks.count);
        case BP_OP_MIX_STREAMS:
            return mix_streams(x(0), x(1), graph.values[node.output].width);
        case BP_OP_SPREAD_STREAMS:
            return spread_streams(x(0), x(1), node.inputs[2] == BP_NONE ? nullptr : &x(2));
        }
        throw std::invalid_argument(fmt::format("operation {} has no reference", node.op));
    };
    for (const bp_node &node : graph.nodes) {
        values[node.output] = compute(node);
    }
    return values;
}

CacheSlot &Reference::slot(const Graph &graph, uint32_t cache, const bp_step &step, size_t token,
                           uint32_t position) {
    const uint32_t *table = bp_pages(&step, graph.caches[cache].page_table, step.sequences[token]);
    return caches_[cache][table[position / BP_PAGE_TOKENS]][position % BP_PAGE_TOKENS];
}

// It is called once for each token, before that token changes the state.
std::span<double> Reference::state(const Graph &graph, const bp_node &node, const bp_step &step,
                                   size_t token) {
    const bp_cache_info &info = graph.caches[node.cache];
    const uint32_t sequence = step.sequences[token];
    const uint32_t *pages = bp_pages(&step, info.page_table, sequence);
    const auto [first, end] =
        std::equal_range(step.sequences, step.sequences + step.token_count, sequence);
    if (const uint32_t *own = step.sequences + token;
        (node.flags & BP_STATE_HISTORY) && own != first &&
        bp_wants_history(&step, info.page_table, sequence, static_cast<uint32_t>(end - first))) {
        copy_page(node.cache, pages[0], pages[end - own]);
    }
    std::vector<double> &elements = states_[node.cache][pages[0]];
    if (step.positions[token] == 0) {
        elements.assign(size_t{info.head_count} * info.head_size, 0);
    }
    return elements;
}

std::span<const double> Reference::optional_vector(uint32_t weight) const {
    return weight == BP_NONE ? Row() : Row(weights_.at(weight).elements);
}

} // namespace backplane::check
