#include "judge.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include <fmt/core.h>

#include "random_data.hpp"
#include "reference_sampling.hpp"

namespace backplane::check {
namespace {

// The error of a shorter row is mostly luck: its exact elements may all happen to be near zero.
constexpr size_t shortest_row_judged_alone = 32;

bool is_index(double number, size_t count) {
    return number >= 0 && number < static_cast<double>(count) && number == std::floor(number);
}

double node_tolerance(const Graph &graph, const bp_node &node) {
    switch (node.op) {
    case BP_OP_MATMUL:
    case BP_OP_EXPERT_MATMUL:
    case BP_OP_EXPERT_SUM:
        if (graph.weights[node.weights[0]].hints & BP_WEIGHT_FP8_ACTIVATIONS) {
            return BP_TOLERANCE_FP8_MATMUL;
        }
        [[fallthrough]];
    case BP_OP_HEAD_MATMUL:
        return is_quantized(graph.weights[node.weights[0]].type) ? BP_TOLERANCE_QUANTIZED_MATMUL
                                                                 : BP_TOLERANCE_FLOAT_MATMUL;
    case BP_OP_ROPE:
        return BP_TOLERANCE_ROPE;
    case BP_OP_ATTENTION:
        return is_quantized(graph.caches[node.cache].type) ? BP_TOLERANCE_QUANTIZED_ATTENTION
                                                           : BP_TOLERANCE_ATTENTION;
    case BP_OP_ENCODER_ATTENTION:
    case BP_OP_LATENT_ATTENTION:
        return BP_TOLERANCE_ATTENTION;
    case BP_OP_GATED_DELTA_RULE:
    case BP_OP_SELECTIVE_SCAN:
        return BP_TOLERANCE_DELTA_RULE;
    case BP_OP_EMBED:
    case BP_OP_SELECT_ROWS:
    case BP_OP_SLICE:
    case BP_OP_ADD:
    case BP_OP_MULTIPLY:
    case BP_OP_SCALE:
    case BP_OP_SOFT_CAP:
    case BP_OP_RMS_NORM:
    case BP_OP_LAYER_NORM:
    case BP_OP_ACTIVATION:
    case BP_OP_GATED_ACTIVATION:
    case BP_OP_TOP_K:
    case BP_OP_SCALE_ROWS:
    case BP_OP_CLAMPED_GATED_ACTIVATION:
    case BP_OP_ROUTE_EXPERTS:
    case BP_OP_CAUSAL_CONVOLUTION:
    case BP_OP_POOL_ROWS:
    case BP_OP_CLAMP:
    case BP_OP_HADAMARD:
    case BP_OP_MIX_STREAMS:
    case BP_OP_SPREAD_STREAMS:
    case BP_OP_CHOOSE_BLOCKS: // its choice has a rule of its own, as has the next
    case BP_OP_SAMPLE:
        return BP_TOLERANCE_ELEMENTWISE;
    }
    throw std::invalid_argument(fmt::format("operation {} has no tolerance", node.op));
}

} // namespace

double tolerance(const Graph &graph, uint32_t value) {
    std::set<uint32_t> sources = {value};
    std::set<uint32_t> caches_read;
    double squares = 0;
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
        if (sources.contains(node->output)) {
            squares += std::pow(node_tolerance(graph, *node), 2);
            sources.insert(std::begin(node->inputs), std::end(node->inputs));
            caches_read.insert(node->cache);
        } else if (node->op == BP_OP_ATTENTION && caches_read.contains(node->cache)) {
            sources.insert({node->inputs[1], node->inputs[2]});
        }
    }
    return std::sqrt(squares);
}

void Judge::Squares::add(double actual, double expected) {
    error += (actual - expected) * (actual - expected);
    exact += expected * expected;
}

Judge::Judge(const Graph &graph, uint32_t value)
    : node_(*std::ranges::find(graph.nodes, value, &bp_node::output)),
      reads_exact_input_(std::ranges::count(graph.inputs, node_.inputs[0]) > 0),
      tolerance_(tolerance(graph, value)) {}

void Judge::compare(std::span<const float> actual, const std::vector<Matrix> &exact,
                    const std::string &step_name, std::span<const bp_sampling> sampling) {
    const Matrix &expected = exact[node_.output];
    for (size_t r = 0; r < actual.size() / expected.width; ++r) {
        const std::span row = actual.subspan(r * expected.width, expected.width);
        const std::string where = fmt::format("row {} of {}", r, step_name);
        Squares squares;
        if (node_.op == BP_OP_TOP_K) {
            squares = top_k_squares(row, expected.row(r), exact[node_.inputs[0]].row(r), where);
        } else if (node_.op == BP_OP_SAMPLE) {
            judge(sample_squares(row, expected.row(r), exact[node_.inputs[0]].row(r), sampling[r],
                                 where),
                  where);
            continue;
        } else if (node_.op == BP_OP_CHOOSE_BLOCKS) {
            const auto [own, right] = std::ranges::mismatch(row, expected.row(r));
            if (own != row.end()) {
                throw Mismatch(fmt::format("choose_blocks, {}: place {} has block {}, not {}",
                                           where, own - row.begin(), *own, *right));
            }
        } else {
            // Indices are right or wrong, and would drown the errors of the shares.
            const size_t indices = node_.op == BP_OP_ROUTE_EXPERTS ? row.size() / 2 : 0;
            if (!std::ranges::equal(row.first(indices), expected.row(r).first(indices))) {
                throw Mismatch(fmt::format("route_experts, {}: it chose other experts", where));
            }
            for (size_t i = indices; i < row.size(); ++i) {
                squares.add(row[i], expected.row(r)[i]);
            }
        }
        if (row.size() >= shortest_row_judged_alone || !std::isfinite(squares.error)) {
            judge(squares, where);
        } else {
            short_rows_.error += squares.error;
            short_rows_.exact += squares.exact;
        }
    }
}

double Judge::finish() {
    judge(short_rows_, "all rows together");
    return worst_share_;
}

// Where the input has errors of its own, near ties may fall either way. Each reported element must
// then be close both to the exact one of its rank and to the exact one at its index.
Judge::Squares Judge::top_k_squares(std::span<const float> actual, std::span<const double> expected,
                                    std::span<const double> input, const std::string &where) const {
    const size_t k = node_.parameters.top_k.count;
    Squares squares;
    for (size_t i = 0; i < k; ++i) {
        const double index = actual[i];
        const bool is_new_index =
            is_index(index, input.size()) && std::ranges::count(actual.first(i), actual[i]) == 0;
        if (!is_new_index || (reads_exact_input_ && index != expected[i])) {
            throw Mismatch(fmt::format("top_k, {}: place {} has index {}, not {}", where, i, index,
                                       expected[i]));
        }
        squares.add(actual[k + i], expected[k + i]);
        squares.add(actual[k + i], input[static_cast<size_t>(index)]);
    }
    squares.add(actual[2 * k], expected[2 * k]);
    return squares;
}

Judge::Squares Judge::sample_squares(std::span<const float> actual, Row expected, Row logits,
                                     const bp_sampling &sampling, const std::string &where) {
    const double choice = actual[0];
    if (!is_index(choice, logits.size())) {
        throw Mismatch(fmt::format("sample, {}: its choice, {}, is no token", where, choice));
    }
    Squares squares{.exact = 1}; // both numbers may happen to be near zero
    if (std::isnan(expected[1])) {
        if (!std::isnan(actual[1])) {
            throw Mismatch(fmt::format("sample, {}: a logit is NaN or no token is left, and yet "
                                       "the second element is a number",
                                       where));
        }
        return squares;
    }
    const auto token = static_cast<uint32_t>(choice);
    if ((choice != expected[0] || actual[3] != expected[3]) &&
        !(is_index(actual[3], 2) && may_choose(logits, sampling, token, actual[3] == 1))) {
        throw Mismatch(fmt::format(
            "sample, {}: it chose token {} (logit {:g}, last element {}), not {} ({:g}, {}), with "
            "temperature {}, top_k {}, top_p {}, min_p {}, draw {}, {} adjustments and {} mask",
            where, token, logits[token], actual[3], expected[0], expected[1], expected[3],
            sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.draw,
            sampling.adjustment_count, sampling.mask ? "a" : "no"));
    }
    squares.add(actual[1], logits[token]);
    squares.add(actual[2], expected[2]);
    return squares;
}

void Judge::judge(const Squares &squares, const std::string &where) {
    if (!std::isfinite(squares.error)) {
        throw Mismatch(fmt::format("{}, {}: an element is not finite, or was never written",
                                   operation_name(node_.op), where));
    }
    const double error = squares.error == 0 ? 0 : std::sqrt(squares.error / squares.exact);
    if (error > tolerance_) {
        throw Mismatch(fmt::format("{}, {}: the error is {:.2e}, and the tolerance {:.2e}",
                                   operation_name(node_.op), where, error, tolerance_));
    }
    worst_share_ = std::max(worst_share_, error / tolerance_);
}

} // namespace backplane::check
