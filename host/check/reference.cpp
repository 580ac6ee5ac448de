#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/decode.h"
#include "backplane/helpers.h"
#include "reference_layers.hpp"
#include "reference_sampling.hpp"

namespace backplane::check {
namespace {

double soft_cap(double x, double limit) {
    return limit * std::tanh(x / limit);
}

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
Matrix norm(Matrix x, Row gain, Row bias, double epsilon, bool centred) {
    const auto length = static_cast<double>(gain.size());
    for (size_t start = 0; start < x.elements.size(); start += gain.size()) {
        const std::span run(&x.elements[start], gain.size());
        const double mean = centred ? std::reduce(run.begin(), run.end()) / length : 0;
        for (double &element : run) {
            element -= mean;
        }
        const double deviation = std::sqrt(dot(run, run) / length + epsilon);
        for (size_t i = 0; i < run.size(); ++i) {
            run[i] = run[i] / deviation * gain[i] + (bias.empty() ? 0 : bias[i]);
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

Matrix rope(Matrix x, Row frequencies, const bp_node &node, const uint32_t *positions) {
    const auto [head_size, pairing, scale] = node.parameters.rope;
    const bool adjacent = pairing == BP_ROPE_ADJACENT;
    for (size_t r = 0; r < x.rows; ++r) {
        for (size_t i = 0; i < frequencies.size(); ++i) {
            const double angle = static_cast<float>(positions[r] * frequencies[i]);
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

// One query head, over the cache head that starts at `offset` in each slot. `sink` may be empty.
void attend(Row query, const std::vector<const CacheSlot *> &visible, size_t offset, Row sink,
            const bp_node &node, std::span<double> y) {
    const auto &parameters = node.parameters.attention;
    std::vector<double> scores;
    for (const CacheSlot *slot : visible) {
        const double score =
            parameters.scale * dot(query, Row(slot->keys).subspan(offset, query.size()));
        scores.push_back(parameters.soft_cap == 0 ? score : soft_cap(score, parameters.soft_cap));
    }
    scores.insert(scores.end(), sink.begin(), sink.end());

    const double normaliser = log_sum_exp(scores);
    for (size_t j = 0; j < visible.size(); ++j) {
        const double share = std::exp(scores[j] - normaliser);
        for (size_t i = 0; i < y.size(); ++i) {
            y[i] += share * visible[j]->values[offset + i];
        }
    }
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
        const auto state_of = [&](size_t token) { return state(graph, node.cache, step, token); };
        switch (node.op) {
        case BP_OP_EMBED:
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
            return norm(x(0), w(0), w(1), p.norm.epsilon, node.op == BP_OP_LAYER_NORM);
        case BP_OP_MATMUL:
            return matmul(x(0), weights_.at(node.weights[0]), w(1));
        case BP_OP_ACTIVATION:
            return each_element(x(0), [&](double a) { return activate(p.activation.function, a); });
        case BP_OP_GATED_ACTIVATION:
            return each_pair(x(0), x(1), [&](double gate, double up) {
                return activate(p.activation.function, gate) * up;
            });
        case BP_OP_ROPE:
            return rope(x(0), w(0), node, step.positions);
        case BP_OP_ATTENTION:
            return attention(graph, node, step, values);
        case BP_OP_TOP_K:
            return top_k(x(0), p.top_k.count);
        case BP_OP_SCALE_ROWS:
            return scale_rows(x(0), x(1));
        case BP_OP_CLAMPED_GATED_ACTIVATION:
            return each_pair(x(0), x(1), [&](double gate, double up) {
                return clamped_gated_activation(gate, up, p.clamped.limit, p.clamped.slope);
            });
        case BP_OP_ROUTE_EXPERTS:
            return route_experts(x(0), w(0), node);
        case BP_OP_EXPERT_MATMUL:
            return expert_matmul(x(0), x(1), experts());
        case BP_OP_EXPERT_SUM:
            return expert_sum(x(0), x(1), experts());
        case BP_OP_CAUSAL_CONVOLUTION:
            return causal_convolution(x(0), weights_.at(node.weights[0]), p.activation.function,
                                      state_of);
        case BP_OP_GATED_DELTA_RULE:
            return gated_delta_rule(x(0), {x(1), x(2), w(0), w(1)}, node, state_of);
        case BP_OP_SAMPLE:
            return sample(x(0), sampling);
        }
        throw std::invalid_argument(fmt::format("operation {} has no reference", node.op));
    };
    for (const bp_node &node : graph.nodes) {
        values[node.output] = compute(node);
    }
    return values;
}

Matrix Reference::attention(const Graph &graph, const bp_node &node, const bp_step &step,
                            const std::vector<Matrix> &values) {
    const bp_cache_info &cache = graph.caches[node.cache];
    std::map<uint32_t, Page> &pages = caches_[node.cache];
    const auto slot = [&](size_t token, uint32_t position) -> CacheSlot & {
        const uint32_t *table = bp_pages(&step, cache.page_table, step.sequences[token]);
        return pages[table[position / BP_PAGE_TOKENS]][position % BP_PAGE_TOKENS];
    };

    for (size_t t = 0; t < step.token_count && node.inputs[1] != BP_NONE; ++t) {
        const Row k = values[node.inputs[1]].row(t);
        const Row v = values[node.inputs[2]].row(t);
        slot(t, step.positions[t]) = {{k.begin(), k.end()}, {v.begin(), v.end()}};
    }

    const Matrix &queries = values[node.inputs[0]];
    const Row sinks = optional_vector(node.weights[0]);
    const uint32_t window = node.parameters.attention.window;
    const size_t size = cache.head_size;
    const size_t head_count = queries.width / size;
    const size_t group_size = head_count / cache.head_count;

    Matrix y(queries.rows, queries.width);
    for (size_t t = 0; t < queries.rows; ++t) {
        std::vector<const CacheSlot *> visible;
        for (uint32_t j = 0; j <= step.positions[t]; ++j) {
            if (window == 0 || step.positions[t] - j < window) {
                visible.push_back(&slot(t, j));
            }
        }
        for (size_t h = 0; h < head_count; ++h) {
            attend(queries.row(t).subspan(h * size, size), visible, h / group_size * size,
                   sinks.empty() ? sinks : sinks.subspan(h, 1), node,
                   y.row(t).subspan(h * size, size));
        }
    }
    return y;
}

std::span<double> Reference::state(const Graph &graph, uint32_t cache, const bp_step &step,
                                   size_t token) {
    const bp_cache_info &info = graph.caches[cache];
    std::vector<double> &elements =
        states_[cache][*bp_pages(&step, info.page_table, step.sequences[token])];
    if (step.positions[token] == 0) {
        elements.assign(size_t{info.head_count} * info.head_size, 0);
    }
    return elements;
}

std::span<const double> Reference::optional_vector(uint32_t weight) const {
    return weight == BP_NONE ? Row() : Row(weights_.at(weight).elements);
}

} // namespace backplane::check
