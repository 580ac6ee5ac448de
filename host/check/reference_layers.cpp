#include "reference_layers.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace backplane::check {
namespace {

// Element i of what one expert makes of x.
double expert_result(const Experts &experts, double expert, size_t i, Row x) {
    const size_t row = static_cast<size_t>(expert) * experts.rows + i;
    return dot(experts.matrices.row(row), x) + (experts.biases.empty() ? 0 : experts.biases[row]);
}

std::vector<double> unit(Row x, double epsilon) {
    const double length = std::sqrt(dot(x, x) + epsilon);
    std::vector<double> y(x.size());
    std::ranges::transform(x, y.begin(), [&](double element) { return element / length; });
    return y;
}

std::vector<uint32_t> choose_experts(RoutingRanks ranks, const bp_node &node) {
    if (!ranks.groups.empty()) {
        const auto groups = best_indices(ranks.groups, node.parameters.routing.chosen_groups);
        const size_t size = ranks.experts.size() / ranks.groups.size();
        for (size_t expert = 0; expert < ranks.experts.size(); ++expert) {
            if (std::ranges::count(groups, expert / size) == 0) {
                ranks.experts[expert] = -INFINITY;
            }
        }
    }
    return best_indices(ranks.experts, node.parameters.routing.count);
}

} // namespace

RoutingRanks routing_ranks(Row scores, Row biases, const bp_node &node) {
    const bool by_sigmoid = (node.flags & BP_ROUTE_BY_SIGMOID) != 0;
    RoutingRanks ranks{.experts = {scores.begin(), scores.end()}};
    for (size_t i = 0; by_sigmoid && i < scores.size(); ++i) {
        ranks.experts[i] = sigmoid(scores[i]) + (biases.empty() ? 0 : biases[i]);
    }
    if (node.flags & BP_ROUTE_BY_GROUPS) {
        const size_t size = scores.size() / node.parameters.routing.group_count;
        for (size_t first = 0; first < scores.size(); first += size) {
            const Row group = Row(ranks.experts).subspan(first, size);
            const std::vector<uint32_t> best = best_indices(group, 2);
            ranks.groups.push_back(group[best[0]] + (by_sigmoid ? group[best[1]] : 0));
        }
    }
    return ranks;
}

Matrix route_experts(const Matrix &scores, Row factors, Row biases, const bp_node &node) {
    const size_t k = node.parameters.routing.count;
    Matrix y(scores.rows, 2 * k);
    for (size_t r = 0; r < scores.rows; ++r) {
        const Row all = scores.row(r);
        const std::vector<uint32_t> chosen = choose_experts(routing_ranks(all, biases, node), node);
        const bool by_sigmoid = (node.flags & BP_ROUTE_BY_SIGMOID) != 0;
        const double normaliser = log_sum_exp(all);
        std::vector<double> weights(k);
        std::ranges::transform(chosen, weights.begin(), [&](uint32_t expert) {
            return by_sigmoid ? sigmoid(all[expert]) : std::exp(all[expert] - normaliser);
        });
        const double total =
            node.flags & BP_SHARES_AMONG_ALL ? 1 : std::reduce(weights.begin(), weights.end());
        for (size_t j = 0; j < k; ++j) {
            y.row(r)[j] = chosen[j];
            y.row(r)[k + j] = weights[j] / total * (factors.empty() ? 1 : factors[chosen[j]]);
        }
    }
    return y;
}

Matrix expert_matmul(const Matrix &x, const Matrix &routing, const Experts &experts) {
    const size_t k = routing.width / 2;
    Matrix y(x.rows, k * experts.rows);
    for (size_t r = 0; r < x.rows; ++r) {
        for (size_t j = 0; j < k; ++j) {
            for (size_t i = 0; i < experts.rows; ++i) {
                y.row(r)[j * experts.rows + i] =
                    expert_result(experts, routing.row(r)[j], i, x.row(r));
            }
        }
    }
    return y;
}

Matrix expert_sum(const Matrix &x, const Matrix &routing, const Experts &experts) {
    const size_t k = routing.width / 2;
    const size_t columns = experts.matrices.width;
    Matrix y(x.rows, experts.rows);
    for (size_t r = 0; r < x.rows; ++r) {
        for (size_t j = 0; j < k; ++j) {
            const Row run = x.row(r).subspan(j * columns, columns);
            for (size_t i = 0; i < experts.rows; ++i) {
                y.row(r)[i] +=
                    routing.row(r)[k + j] * expert_result(experts, routing.row(r)[j], i, run);
            }
        }
    }
    return y;
}

Matrix causal_convolution(const Matrix &x, const Matrix &taps, Row biases, const bp_node &node,
                          const StateOf &state_of) {
    const uint32_t function = node.parameters.convolution.function;
    const size_t dilation =
        node.flags & BP_CONVOLUTION_DILATED ? node.parameters.convolution.dilation : 1;
    Matrix y(x.rows, x.width);
    for (size_t r = 0; r < x.rows; ++r) {
        const std::span<double> earlier = state_of(r); // [position][channel]
        std::vector<double> window(earlier.begin(), earlier.end());
        window.insert(window.end(), x.row(r).begin(), x.row(r).end());
        for (size_t channel = 0; channel < x.width; ++channel) {
            double sum = biases.empty() ? 0 : biases[channel];
            for (size_t tap = 0; tap < taps.width; ++tap) {
                sum += taps.row(channel)[tap] * window[tap * dilation * x.width + channel];
            }
            y.row(r)[channel] = function == BP_NONE ? sum : activate(function, sum);
        }
        std::ranges::copy(Row(window).subspan(x.width), earlier.begin());
    }
    return y;
}

Matrix gated_delta_rule(const Matrix &x, const DeltaRuleGates &gates, const bp_node &node,
                        const StateOf &state_of) {
    const auto [key_heads, key_size, order, epsilon] = node.parameters.delta;
    const size_t heads = gates.steps.width;
    const size_t keys_width = size_t{key_heads} * key_size;
    const size_t value_size = (x.width - 2 * keys_width) / heads;

    Matrix y(x.rows, heads * value_size);
    for (size_t r = 0; r < x.rows; ++r) {
        const std::span<double> state = state_of(r); // [head][element of a value][of a key]
        for (size_t h = 0; h < heads; ++h) {
            const size_t pair = order == BP_HEADS_TILED ? h % key_heads : h / (heads / key_heads);
            const auto query = unit(x.row(r).subspan(pair * key_size, key_size), epsilon);
            const auto key =
                unit(x.row(r).subspan(keys_width + pair * key_size, key_size), epsilon);
            const double step = std::log1p(std::exp(gates.steps.row(r)[h] + gates.step_biases[h]));
            const double decay = std::exp(gates.decay_rates[h] * step);
            const double strength = sigmoid(gates.strengths.row(r)[h]);

            for (size_t i = h * value_size; i < (h + 1) * value_size; ++i) {
                const std::span<double> column = state.subspan(i * key_size, key_size);
                const double recalled = decay * dot(key, column);
                const double correction = strength * (x.row(r)[2 * keys_width + i] - recalled);
                for (size_t j = 0; j < key_size; ++j) {
                    column[j] = decay * column[j] + key[j] * correction;
                }
                y.row(r)[i] = dot(query, column) / std::sqrt(key_size);
            }
        }
    }
    return y;
}

Matrix selective_scan(const Matrix &x, const ScanGates &gates, const bp_node &node,
                      const StateOf &state_of) {
    const auto [groups, size, least_step] = node.parameters.scan;
    const size_t heads = gates.steps.width;
    Matrix y(x.rows, x.width - size_t{2} * groups * size);
    const size_t head_size = y.width / heads;
    for (size_t r = 0; r < x.rows; ++r) {
        const std::span<double> state = state_of(r); // [head][row][column]
        for (size_t h = 0; h < heads; ++h) {
            const size_t group = h / (heads / groups);
            const Row b = x.row(r).subspan(y.width + group * size, size);
            const Row c = x.row(r).subspan(y.width + (groups + group) * size, size);
            const double step = std::max<double>(
                std::log1p(std::exp(gates.steps.row(r)[h] + gates.step_biases[h])), least_step);
            const double decay = std::exp(gates.decay_rates[h] * step);
            for (size_t i = h * head_size; i < (h + 1) * head_size; ++i) {
                const std::span<double> row = state.subspan(i * size, size);
                const double input = x.row(r)[i];
                for (size_t j = 0; j < size; ++j) {
                    row[j] = decay * row[j] + input * step * b[j];
                }
                y.row(r)[i] = dot(row, c) + gates.skips[h] * input;
            }
        }
    }
    return y;
}

} // namespace backplane::check
