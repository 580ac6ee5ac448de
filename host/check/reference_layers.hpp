// The reference for the operations of expert layers and recurrent layers.
#pragma once

#include <functional>

#include "backplane/graph.h"
#include "reference_math.hpp"

namespace backplane::check {

// What decides a token's routing: a rank for each expert and, with BP_ROUTE_BY_GROUPS, each group.
struct RoutingRanks {
    std::vector<double> experts;
    std::vector<double> groups;
};

RoutingRanks routing_ranks(Row scores, Row biases, const bp_node &node);
Matrix route_experts(const Matrix &scores, Row factors, Row biases, const bp_node &node);

// The matrices of all experts, one below the other. `biases` may be empty.
struct Experts {
    const Matrix &matrices;
    size_t rows; // of one expert
    Row biases;
};

Matrix expert_matmul(const Matrix &x, const Matrix &routing, const Experts &experts);
Matrix expert_sum(const Matrix &x, const Matrix &routing, const Experts &experts);

// The state of a token's sequence, as the token before it left it. Called once for each, in order.
using StateOf = std::function<std::span<double>(size_t token)>;

Matrix causal_convolution(const Matrix &x, const Matrix &taps, Row biases, const bp_node &node,
                          const StateOf &state_of);

struct DeltaRuleGates {
    const Matrix &steps;
    const Matrix &strengths;
    Row decay_rates;
    Row step_biases;
};

Matrix gated_delta_rule(const Matrix &x, const DeltaRuleGates &gates, const bp_node &node,
                        const StateOf &state_of);

struct ScanGates {
    const Matrix &steps;
    Row decay_rates;
    Row step_biases;
    Row skips;
};

Matrix selective_scan(const Matrix &x, const ScanGates &gates, const bp_node &node,
                      const StateOf &state_of);

} // namespace backplane::check
