// GraphBuilder's operations that treat each row alone.
#include <algorithm>
#include <bit>

#include "graph.hpp"
#include "shape_checks.hpp"

namespace backplane {
namespace {

void check_choice(uint32_t op, uint32_t count, uint32_t width) {
    const uint32_t most = std::min<uint32_t>(width, BP_MAX_TOP_K);
    require(count >= 1 && count <= most, operation_name(op), "k is {}, not from 1 to {}", count,
            most);
    require(width <= 1 << 24, operation_name(op), "f32 cannot hold the indices of a row of {}",
            width);
}

} // namespace

ValueId GraphBuilder::embed(WeightId table) {
    check_single(BP_OP_EMBED, table);
    return append(BP_OP_EMBED, {BP_ROWS_TOKENS, info(table).columns}, {}, {table});
}

ValueId GraphBuilder::embed_positions(WeightId table) {
    const ValueId y = embed(table);
    last_node().flags = BP_EMBED_BY_POSITION;
    return y;
}

ValueId GraphBuilder::embed_rows(WeightId table, ValueId rows) {
    check_shape(BP_OP_EMBED, rows, {BP_ROWS_TOKENS, 1});
    const ValueId y = embed(table);
    last_node().flags = BP_EMBED_BY_INPUT;
    last_node().inputs[0] = rows.index;
    return y;
}

ValueId GraphBuilder::select_rows(ValueId x) {
    check_shape(BP_OP_SELECT_ROWS, x, {BP_ROWS_TOKENS, width(x)});
    return append(BP_OP_SELECT_ROWS, {BP_ROWS_SELECTED, width(x)}, {x});
}

ValueId GraphBuilder::slice(ValueId x, uint32_t offset, uint32_t count) {
    require(count > 0 && uint64_t{offset} + count <= width(x), "slice",
            "{} elements from {} on are no part of a row of {}", count, offset, width(x));
    const ValueId y = append(BP_OP_SLICE, {shape(x).rows, count}, {x});
    last_node().parameters.slice = {offset};
    return y;
}

ValueId GraphBuilder::add(ValueId a, ValueId b) {
    check_shape(BP_OP_ADD, b, shape(a));
    return append(BP_OP_ADD, shape(a), {a, b});
}

ValueId GraphBuilder::multiply(ValueId a, ValueId b) {
    check_shape(BP_OP_MULTIPLY, b, shape(a));
    return append(BP_OP_MULTIPLY, shape(a), {a, b});
}

ValueId GraphBuilder::scale(ValueId x, float factor) {
    const ValueId y = append(BP_OP_SCALE, shape(x), {x});
    last_node().parameters.scale = {factor};
    return y;
}

ValueId GraphBuilder::soft_cap(ValueId x, float limit) {
    require(limit > 0, "soft_cap", "its limit, {}, is not positive", limit);
    const ValueId y = append(BP_OP_SOFT_CAP, shape(x), {x});
    last_node().parameters.soft_cap = {limit};
    return y;
}

ValueId GraphBuilder::rms_norm(ValueId x, WeightId gain, float epsilon) {
    check_norm(BP_OP_RMS_NORM, x, gain);
    const ValueId y = append(BP_OP_RMS_NORM, shape(x), {x}, {gain});
    last_node().parameters.norm = {epsilon};
    return y;
}

ValueId GraphBuilder::group_rms_norm(ValueId x, WeightId gain, uint32_t group_size, float epsilon) {
    check_required(BP_OP_RMS_NORM, {gain}, width(x));
    require(is_multiple(width(x), group_size), "rms_norm", "a row of {} is not whole groups of {}",
            width(x), group_size);
    const ValueId y = rms_norm(x, gain, epsilon);
    if (group_size < width(x)) {
        last_node().flags = BP_NORM_BY_GROUPS;
        last_node().parameters.norm.group_size = group_size;
    }
    return y;
}

ValueId GraphBuilder::layer_norm(ValueId x, WeightId gain, WeightId bias, float epsilon) {
    check_norm(BP_OP_LAYER_NORM, x, gain);
    check_vector(BP_OP_LAYER_NORM, bias, info(gain).columns);
    const ValueId y = append(BP_OP_LAYER_NORM, shape(x), {x}, {gain, bias});
    last_node().parameters.norm = {epsilon};
    return y;
}

ValueId GraphBuilder::matmul(ValueId x, WeightId matrix, WeightId bias) {
    check_single(BP_OP_MATMUL, matrix);
    require(info(matrix).columns == width(x), "matmul", "{} has {} columns, but its input has {}",
            name(matrix), info(matrix).columns, width(x));
    check_vector(BP_OP_MATMUL, bias, info(matrix).rows);
    return append(BP_OP_MATMUL, {shape(x).rows, info(matrix).rows}, {x}, {matrix, bias});
}

ValueId GraphBuilder::activation(ValueId x, uint32_t function) {
    const ValueId y = append(BP_OP_ACTIVATION, shape(x), {x});
    last_node().parameters.activation = {function};
    return y;
}

ValueId GraphBuilder::gated_activation(ValueId gate, ValueId up, uint32_t function) {
    check_shape(BP_OP_GATED_ACTIVATION, up, shape(gate));
    const ValueId y = append(BP_OP_GATED_ACTIVATION, shape(gate), {gate, up});
    last_node().parameters.activation = {function};
    return y;
}

ValueId GraphBuilder::head_matmul(ValueId x, WeightId matrices) {
    const bp_weight_info &heads = info(matrices);
    require(heads.type == BP_TYPE_F16 && heads.columns % 8 == 0, "head_matmul",
            "{} has rows of {} {}, where a multiple of 8 f16 is needed", name(matrices),
            heads.columns, bp_traits(heads.type).name);
    check_shape(BP_OP_HEAD_MATMUL, x, {shape(x).rows, heads.depth * heads.columns});
    return append(BP_OP_HEAD_MATMUL, {shape(x).rows, heads.depth * heads.rows}, {x}, {matrices});
}

ValueId GraphBuilder::clamp(ValueId x, float low, float high) {
    require(low <= high, "clamp", "nothing lies between {} and {}", low, high);
    const ValueId y = append(BP_OP_CLAMP, shape(x), {x});
    last_node().parameters.clamp = {low, high};
    return y;
}

ValueId GraphBuilder::hadamard(ValueId x, uint32_t size, WeightId signs, bool inverse) {
    require(std::has_single_bit(size) && size >= 2 && size <= 4096 && width(x) % size == 0,
            "hadamard", "{} is no power of two from 2 to 4096 that divides a row of {}", size,
            width(x));
    check_vector(BP_OP_HADAMARD, signs, width(x));
    const ValueId y = append(BP_OP_HADAMARD, shape(x), {x}, {signs});
    last_node().flags = inverse ? BP_HADAMARD_INVERSE : 0;
    last_node().parameters.hadamard = {size};
    return y;
}

ValueId GraphBuilder::mix_streams(ValueId streams, ValueId factors, uint32_t count) {
    check_shape(BP_OP_MIX_STREAMS, factors, shape(streams));
    require(is_multiple(width(streams), count), "mix_streams", "a row of {} is not {} streams",
            width(streams), count);
    return append(BP_OP_MIX_STREAMS, {shape(streams).rows, width(streams) / count},
                  {streams, factors});
}

ValueId GraphBuilder::spread_streams(ValueId x, ValueId factors, ValueId streams) {
    const bp_value result{shape(x).rows, width(x) * width(factors)};
    check_shape(BP_OP_SPREAD_STREAMS, factors, {result.rows, width(factors)});
    if (streams.index != BP_NONE) {
        check_shape(BP_OP_SPREAD_STREAMS, streams, result);
    }
    return append(BP_OP_SPREAD_STREAMS, result, {x, factors, streams});
}

ValueId GraphBuilder::top_k(ValueId x, uint32_t count) {
    check_choice(BP_OP_TOP_K, count, width(x));
    const ValueId y = append(BP_OP_TOP_K, {shape(x).rows, 2 * count + 1}, {x});
    last_node().parameters.top_k = {count};
    return y;
}

ValueId GraphBuilder::sample(ValueId logits) {
    check_shape(BP_OP_SAMPLE, logits, {BP_ROWS_SELECTED, width(logits)});
    check_choice(BP_OP_SAMPLE, 1, width(logits));
    return append(BP_OP_SAMPLE, {BP_ROWS_SELECTED, 4}, {logits});
}

ValueId GraphBuilder::scale_rows(ValueId x, ValueId factor) {
    check_shape(BP_OP_SCALE_ROWS, factor, {shape(x).rows, 1});
    return append(BP_OP_SCALE_ROWS, shape(x), {x, factor});
}

ValueId GraphBuilder::clamped_gated_activation(ValueId gate, ValueId up, float limit, float slope) {
    check_shape(BP_OP_CLAMPED_GATED_ACTIVATION, up, shape(gate));
    require(limit > 0, "clamped_gated_activation", "its limit, {}, is not positive", limit);
    const ValueId y = append(BP_OP_CLAMPED_GATED_ACTIVATION, shape(gate), {gate, up});
    last_node().parameters.clamped = {limit, slope};
    return y;
}

// ---- Experts -----------------------------------------------------------------------------------

ValueId GraphBuilder::route_experts(ValueId scores, const RoutingParameters &parameters) {
    check_choice(BP_OP_ROUTE_EXPERTS, parameters.count, width(scores));
    check_vector(BP_OP_ROUTE_EXPERTS, parameters.factors, width(scores));
    check_vector(BP_OP_ROUTE_EXPERTS, parameters.choice_biases, width(scores));
    require(parameters.by_sigmoid || parameters.choice_biases.index == BP_NONE, "route_experts",
            "a bias on the choice needs the sigmoid");
    const uint32_t groups = parameters.group_count;
    const bool by_groups = parameters.chosen_groups < groups;
    require(!by_groups || (is_multiple(width(scores), groups) && width(scores) / groups >= 2 &&
                           parameters.chosen_groups * (width(scores) / groups) >= parameters.count),
            "route_experts", "{} of {} groups of {} experts in all do not hold {} experts",
            parameters.chosen_groups, groups, width(scores), parameters.count);
    const ValueId y = append(BP_OP_ROUTE_EXPERTS, {shape(scores).rows, 2 * parameters.count},
                             {scores}, {parameters.factors, parameters.choice_biases});
    last_node().flags = (parameters.shares_among_all ? BP_SHARES_AMONG_ALL : 0) |
                        (parameters.by_sigmoid ? BP_ROUTE_BY_SIGMOID : 0) |
                        (by_groups ? BP_ROUTE_BY_GROUPS : 0);
    last_node().parameters.routing = {parameters.count, by_groups ? groups : 0,
                                      by_groups ? parameters.chosen_groups : 0};
    return y;
}

ValueId GraphBuilder::expert_matmul(ValueId x, ValueId routing, WeightId experts, WeightId biases) {
    const uint32_t chosen = check_experts(BP_OP_EXPERT_MATMUL, routing, experts, biases);
    check_shape(BP_OP_EXPERT_MATMUL, x, {shape(routing).rows, info(experts).columns});
    return append(BP_OP_EXPERT_MATMUL, {shape(x).rows, chosen * info(experts).rows}, {x, routing},
                  {experts, biases});
}

ValueId GraphBuilder::expert_sum(ValueId x, ValueId routing, WeightId experts, WeightId biases) {
    const uint32_t chosen = check_experts(BP_OP_EXPERT_SUM, routing, experts, biases);
    check_shape(BP_OP_EXPERT_SUM, x, {shape(routing).rows, chosen * info(experts).columns});
    return append(BP_OP_EXPERT_SUM, {shape(x).rows, info(experts).rows}, {x, routing},
                  {experts, biases});
}

// Returns how many experts a token uses.
uint32_t GraphBuilder::check_experts(uint32_t op, ValueId routing, WeightId experts,
                                     WeightId biases) const {
    const bp_node &router = writer_of(op, routing, BP_OP_ROUTE_EXPERTS);
    const uint32_t routed = width({router.inputs[0]});
    require(routed == info(experts).depth, operation_name(op),
            "{} has {} experts, but the router chooses among {}", name(experts),
            info(experts).depth, routed);
    check_floats(op, biases, info(experts).rows, routed);
    return router.parameters.top_k.count;
}

} // namespace backplane
