#include "graph.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/names.h"

namespace backplane {
namespace {

template <typename Element>
bp_array array_of(const std::vector<Element> &elements) {
    return {elements.data(), static_cast<uint32_t>(elements.size()), sizeof(Element)};
}

// Returns the new element's index.
template <typename Element>
uint32_t push(std::vector<Element> &elements, const Element &element) {
    elements.push_back(element);
    return static_cast<uint32_t>(elements.size() - 1);
}

template <typename... Arguments>
void require(bool holds, std::string_view subject, fmt::format_string<Arguments...> problem,
             Arguments &&...arguments) {
    if (!holds) {
        throw std::invalid_argument(fmt::format(
            "{}: {}", subject, fmt::format(problem, std::forward<Arguments>(arguments)...)));
    }
}

bool is_multiple(uint32_t value, uint32_t unit) {
    return unit > 0 && value % unit == 0;
}

const char *rows_name(bp_value value) {
    return value.rows == BP_ROWS_TOKENS ? "token" : "selected token";
}

void check_choice(uint32_t op, uint32_t count, uint32_t width) {
    const uint32_t most = std::min<uint32_t>(width, BP_MAX_TOP_K);
    require(count >= 1 && count <= most, operation_name(op), "k is {}, not from 1 to {}", count,
            most);
    require(width <= 1 << 24, operation_name(op), "f32 cannot hold the indices of a row of {}",
            width);
}

} // namespace

size_t Subgraph::output_index(std::string_view name) const {
    const auto port = std::ranges::find(outputs, name, &Port::name);
    if (port == outputs.end()) {
        throw std::out_of_range(fmt::format("the graph has no output named '{}'", name));
    }
    return static_cast<size_t>(port - outputs.begin());
}

uint32_t Graph::subgraph_of(uint32_t value) const {
    const auto next = std::ranges::upper_bound(subgraphs, value, {}, &Subgraph::first_value);
    return static_cast<uint32_t>(next - subgraphs.begin() - 1);
}

std::vector<uint32_t> Graph::values_in(uint32_t subgraph, std::vector<uint32_t> mixed) const {
    std::erase_if(mixed, [&](uint32_t value) { return subgraph_of(value) != subgraph; });
    return mixed;
}

uint32_t Graph::output(std::string_view name) const {
    return subgraphs[0].outputs[subgraphs[0].output_index(name)].value;
}

bp_graph Graph::view(const std::vector<bp_node> &own_nodes, const std::vector<uint32_t> &own_inputs,
                     const std::vector<uint32_t> &own_outputs) const {
    return {.struct_size = sizeof(bp_graph),
            .max_tokens = limits.max_tokens,
            .max_selected = limits.max_selected,
            .max_sequences = limits.max_sequences,
            .max_pages = limits.max_pages,
            .page_table_count = limits.page_table_count,
            .nodes = array_of(own_nodes),
            .values = array_of(values),
            .weights = array_of(weights),
            .caches = array_of(caches),
            .inputs = array_of(own_inputs),
            .outputs = array_of(own_outputs)};
}

std::string_view operation_name(uint32_t op) {
    return bp_operation_name(op);
}

// ---- Tables ------------------------------------------------------------------------------------

ValueId GraphBuilder::input(uint32_t width, uint32_t rows, std::string name) {
    require(width > 0, "input", "its width is 0");
    graph_.inputs.push_back(push(graph_.values, {rows, width}));
    graph_.subgraphs.back().inputs.push_back({std::move(name), graph_.inputs.back()});
    return {graph_.inputs.back()};
}

WeightId GraphBuilder::weight(std::string name, const bp_weight_info &info) {
    const bp_type_traits traits = bp_traits(info.type);
    require(traits.name, name, "its type, number {}, is unknown", info.type);
    require(info.columns > 0 && info.rows > 0 && info.depth > 0, name,
            "its shape, {} x {} x {}, is not that of a matrix", info.columns, info.rows,
            info.depth);
    require(is_multiple(info.columns, traits.block_length), name,
            "its rows of {} are not whole {} blocks of {}", info.columns, traits.name,
            traits.block_length);
    graph_.weight_names.push_back(std::move(name));
    return {push(graph_.weights, info)};
}

CacheId GraphBuilder::cache(const bp_cache_info &info) {
    require(info.head_count > 0 && info.head_size > 0, "cache", "it has {} heads of size {}",
            info.head_count, info.head_size);
    require(info.page_table < graph_.limits.page_table_count, "cache",
            "it names page table {}, but there are only {}", info.page_table,
            graph_.limits.page_table_count);
    return {push(graph_.caches, info)};
}

uint32_t GraphBuilder::output(ValueId x, std::string name) {
    require(x.index >= graph_.subgraphs.back().first_value && x.index < graph_.values.size() &&
                std::ranges::count(graph_.inputs, x.index) == 0,
            "output", "value {} is the result of no node", x.index);
    require(std::ranges::count(graph_.outputs, x.index) == 0, "output", "value {} is one already",
            x.index);
    graph_.outputs.push_back(x.index);
    return push(graph_.subgraphs.back().outputs, {std::move(name), x.index});
}

void GraphBuilder::begin_subgraph() {
    graph_.subgraphs.push_back({.first_value = static_cast<uint32_t>(graph_.values.size())});
}

void GraphBuilder::copy_first_subgraph(WeightId replaced, WeightId replacement) {
    begin_subgraph();
    const Graph source = graph_;
    const uint32_t offset = source.subgraphs.back().first_value;
    graph_.values.insert(graph_.values.end(), source.values.begin(),
                         source.values.begin() + source.subgraphs[1].first_value);
    for (bp_node node : source.nodes) {
        if (source.subgraph_of(node.output) == 0) {
            for (uint32_t &value : node.inputs) {
                value += value == BP_NONE ? 0 : offset;
            }
            node.output += offset;
            std::ranges::replace(node.weights, replaced.index, replacement.index);
            graph_.nodes.push_back(node);
        }
    }
    for (const auto &[name, value] : source.subgraphs[0].inputs) {
        graph_.inputs.push_back(value + offset);
        graph_.subgraphs.back().inputs.push_back({name, value + offset});
    }
    for (const auto &[name, value] : source.subgraphs[0].outputs) {
        output({value + offset}, name);
    }
}

// ---- Operations --------------------------------------------------------------------------------

ValueId GraphBuilder::embed(WeightId table) {
    check_single(BP_OP_EMBED, table);
    return append(BP_OP_EMBED, {BP_ROWS_TOKENS, info(table).columns}, {}, {table});
}

ValueId GraphBuilder::embed_positions(WeightId table) {
    const ValueId y = embed(table);
    last_node().flags = BP_EMBED_BY_POSITION;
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

ValueId GraphBuilder::rope(ValueId x, WeightId frequencies, const RopeParameters &parameters) {
    const uint32_t pairs = info(frequencies).columns;
    check_shape(BP_OP_ROPE, x, {BP_ROWS_TOKENS, width(x)});
    check_vector(BP_OP_ROPE, frequencies, pairs);
    require(is_multiple(width(x), parameters.head_size), "rope",
            "a row of {} is not whole heads of {}", width(x), parameters.head_size);
    require(pairs <= parameters.head_size / 2, "rope", "{} pairs do not fit in a head of {}", pairs,
            parameters.head_size);
    const bool by_coordinates = parameters.coordinates.index != BP_NONE;
    if (by_coordinates) {
        check_shape(BP_OP_ROPE, parameters.coordinates,
                    {BP_ROWS_TOKENS, std::min(width(parameters.coordinates), 4U)});
        check_required(BP_OP_ROPE, {parameters.axes}, pairs);
    }
    const ValueId y = append(BP_OP_ROPE, shape(x), {x, parameters.coordinates},
                             {frequencies, by_coordinates ? parameters.axes : WeightId{}});
    last_node().flags = by_coordinates ? BP_ROPE_BY_COORDINATES : 0;
    last_node().parameters.rope = {parameters.head_size, parameters.pairing, parameters.scale};
    return y;
}

ValueId GraphBuilder::attention(ValueId queries, ValueId keys, ValueId values, CacheId cache,
                                const AttentionParameters &parameters) {
    const bp_cache_info &stored = check_cache(BP_OP_ATTENTION, cache, BP_CACHE_ATTENTION);
    const uint32_t stored_width = stored.head_count * stored.head_size;
    check_shape(BP_OP_ATTENTION, queries, {BP_ROWS_TOKENS, width(queries)});
    require(is_multiple(width(queries), stored_width), "attention",
            "queries of width {} are not whole groups for {} cache heads of size {}",
            width(queries), stored.head_count, stored.head_size);
    require((keys.index == BP_NONE) == (values.index == BP_NONE), "attention",
            "it needs both keys and values, or neither");
    if (keys.index != BP_NONE) {
        check_shape(BP_OP_ATTENTION, keys, {BP_ROWS_TOKENS, stored_width});
        check_shape(BP_OP_ATTENTION, values, {BP_ROWS_TOKENS, stored_width});
    }
    check_vector(BP_OP_ATTENTION, parameters.sinks, width(queries) / stored.head_size);

    uint32_t flags = 0;
    uint32_t block_size = 0;
    if (parameters.ahead.index != BP_NONE) {
        check_shape(BP_OP_ATTENTION, parameters.ahead, {BP_ROWS_TOKENS, 1});
        flags = BP_ATTENTION_AHEAD;
    }
    if (parameters.blocks.index != BP_NONE) {
        require(flags == 0 && parameters.window == 0 && parameters.soft_cap == 0 &&
                    parameters.sinks.index == BP_NONE,
                "attention", "chosen blocks go with no window, soft cap, sinks or look ahead");
        block_size = writer_of(BP_OP_ATTENTION, parameters.blocks, BP_OP_CHOOSE_BLOCKS)
                         .parameters.blocks.size;
        flags = BP_ATTENTION_BY_BLOCKS;
    }

    const ValueId visible = flags == BP_ATTENTION_AHEAD ? parameters.ahead : parameters.blocks;
    const ValueId y = append(BP_OP_ATTENTION, shape(queries), {queries, keys, values, visible},
                             {parameters.sinks});
    last_node().flags = flags;
    last_node().cache = cache.index;
    last_node().parameters.attention = {parameters.scale, parameters.soft_cap, parameters.window,
                                        block_size};
    return y;
}

ValueId GraphBuilder::encoder_attention(ValueId queries, ValueId keys, ValueId values,
                                        const EncoderAttentionParameters &parameters) {
    constexpr uint32_t op = BP_OP_ENCODER_ATTENTION;
    check_shape(op, queries, {BP_ROWS_TOKENS, width(queries)});
    check_shape(op, keys, {BP_ROWS_TOKENS, width(keys)});
    check_shape(op, values, shape(keys));
    require(parameters.head_size % 4 == 0, operation_name(op),
            "its heads of {} are not a multiple of 4", parameters.head_size);
    require(is_multiple(width(keys), parameters.head_size) &&
                is_multiple(width(queries), width(keys)),
            operation_name(op), "queries of width {} and keys of {} are not whole heads of {}",
            width(queries), width(keys), parameters.head_size);
    const ValueId y = append(op, shape(queries), {queries, keys, values});
    last_node().parameters.encoder = {parameters.scale, parameters.head_size, parameters.window};
    return y;
}

ValueId GraphBuilder::latent_attention(const LatentAttentionInputs &inputs, CacheId cache,
                                       float scale) {
    constexpr uint32_t op = BP_OP_LATENT_ATTENTION;
    const bp_cache_info &stored = check_cache(op, cache, BP_CACHE_LATENT);
    const uint32_t latent = width(inputs.latent);
    const uint32_t rotated = width(inputs.rotated_key);
    require(
        latent % 16 == 0 && latent <= 512 && rotated % 16 == 0 && rotated <= 64, operation_name(op),
        "a latent of {} and a key of {} are not multiples of 16 up to 512 and 64", latent, rotated);
    require(stored.head_size == latent + rotated, operation_name(op),
            "its cache has rows of {}, not {}", stored.head_size, latent + rotated);
    const uint32_t heads = width(inputs.queries) / latent;
    check_shape(op, inputs.queries, {BP_ROWS_TOKENS, heads * latent});
    check_shape(op, inputs.latent, {BP_ROWS_TOKENS, latent});
    check_shape(op, inputs.rotated_queries, {BP_ROWS_TOKENS, heads * rotated});
    check_shape(op, inputs.rotated_key, {BP_ROWS_TOKENS, rotated});
    const ValueId y =
        append(op, shape(inputs.queries),
               {inputs.queries, inputs.latent, inputs.rotated_queries, inputs.rotated_key});
    last_node().cache = cache.index;
    last_node().parameters.attention = {scale};
    return y;
}

ValueId GraphBuilder::choose_blocks(ValueId queries, ValueId key, CacheId cache,
                                    uint32_t block_size, uint32_t count) {
    constexpr uint32_t op = BP_OP_CHOOSE_BLOCKS;
    const uint32_t size = check_cache(op, cache, BP_CACHE_LATENT).head_size;
    check_shape(op, key, {BP_ROWS_TOKENS, size});
    check_shape(op, queries, {BP_ROWS_TOKENS, width(queries)});
    require(size % 16 == 0 && is_multiple(width(queries), size), operation_name(op),
            "queries of width {} are not whole heads of {}, a multiple of 16", width(queries),
            size);
    require(std::has_single_bit(block_size) && block_size <= BP_PAGE_TOKENS && count > 0,
            operation_name(op), "it cannot choose {} blocks of {} positions", count, block_size);
    const ValueId y = append(op, {BP_ROWS_TOKENS, count}, {queries, key});
    last_node().cache = cache.index;
    last_node().parameters.blocks = {block_size, count};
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

ValueId GraphBuilder::pool_rows(ValueId x, uint32_t kind, uint32_t count) {
    check_shape(BP_OP_POOL_ROWS, x, {BP_ROWS_TOKENS, width(x)});
    require(kind != BP_POOL_JOIN || count > 0, "pool_rows", "it cannot join 0 rows");
    const uint32_t pooled = kind == BP_POOL_JOIN ? count * width(x) : width(x);
    const ValueId y = append(BP_OP_POOL_ROWS, {BP_ROWS_SELECTED, pooled}, {x});
    last_node().parameters.pool = {kind, count};
    return y;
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

// ---- Recurrent layers --------------------------------------------------------------------------

ValueId GraphBuilder::causal_convolution(ValueId x, WeightId taps, CacheId state,
                                         const ConvolutionParameters &parameters) {
    constexpr uint32_t op = BP_OP_CAUSAL_CONVOLUTION;
    const bp_cache_info &stored = check_cache(op, state, BP_CACHE_STATE);
    const uint32_t dilation = parameters.dilation;
    require(is_multiple(stored.head_count, dilation) && (dilation == 1 || stored.head_count <= 32),
            operation_name(op), "a state of {} rows does not suit taps that are {} apart",
            stored.head_count, dilation);
    const uint32_t earlier_taps = stored.head_count / dilation;
    require(earlier_taps < BP_MAX_TAPS, operation_name(op), "it has {} taps, and {} at most fit",
            uint64_t{earlier_taps} + 1, BP_MAX_TAPS);
    check_shape(op, x, {BP_ROWS_TOKENS, stored.head_size});
    check_floats(op, taps, earlier_taps + 1, width(x));
    check_vector(op, parameters.biases, width(x));
    const ValueId y = append(op, shape(x), {x}, {taps, parameters.biases});
    last_node().flags = (parameters.biases.index != BP_NONE ? BP_CONVOLUTION_BIASED : 0) |
                        (dilation > 1 ? BP_CONVOLUTION_DILATED : 0);
    last_node().cache = state.index;
    last_node().parameters.convolution = {parameters.function, dilation > 1 ? dilation : 0};
    return y;
}

ValueId GraphBuilder::selective_scan(ValueId x, ValueId steps, CacheId state,
                                     const ScanParameters &parameters) {
    constexpr uint32_t op = BP_OP_SELECTIVE_SCAN;
    const bp_cache_info &stored = check_cache(op, state, BP_CACHE_STATE);
    const uint32_t heads = stored.head_count;
    const uint32_t columns = parameters.state_size;
    require(is_multiple(heads, parameters.groups), operation_name(op),
            "{} heads are not {} equal groups", heads, parameters.groups);
    require(is_multiple(stored.head_size, columns) && columns % 4 == 0 && columns <= 256,
            operation_name(op),
            "a state of {} elements is no matrix of {} columns, a multiple of 4 up to 256",
            stored.head_size, columns);
    const uint32_t inner = heads * (stored.head_size / columns);
    check_shape(op, x, {BP_ROWS_TOKENS, inner + 2 * parameters.groups * columns});
    check_shape(op, steps, {BP_ROWS_TOKENS, heads});
    const auto vectors = {parameters.decay_rates, parameters.step_biases, parameters.skips};
    check_required(op, vectors, heads);
    const ValueId y = append(op, {BP_ROWS_TOKENS, inner}, {x, steps}, vectors);
    last_node().cache = state.index;
    last_node().parameters.scan = {parameters.groups, columns, parameters.least_step};
    return y;
}

ValueId GraphBuilder::gated_delta_rule(ValueId queries_keys_values, ValueId steps,
                                       ValueId strengths, CacheId state,
                                       const DeltaRuleParameters &parameters) {
    constexpr uint32_t op = BP_OP_GATED_DELTA_RULE;
    const bp_cache_info &stored = check_cache(op, state, BP_CACHE_STATE);
    const uint32_t heads = stored.head_count;
    require(is_multiple(heads, parameters.key_heads), operation_name(op),
            "{} heads are not whole groups for {} key heads", heads, parameters.key_heads);
    require(is_multiple(stored.head_size, parameters.key_size), operation_name(op),
            "a state of {} elements is no matrix of {} rows", stored.head_size,
            parameters.key_size);
    const uint32_t values_width = heads * (stored.head_size / parameters.key_size);
    check_shape(op, queries_keys_values,
                {BP_ROWS_TOKENS, 2 * parameters.key_heads * parameters.key_size + values_width});
    check_shape(op, steps, {BP_ROWS_TOKENS, heads});
    check_shape(op, strengths, {BP_ROWS_TOKENS, heads});
    check_required(op, {parameters.decay_rates, parameters.step_biases}, heads);

    const ValueId y =
        append(op, {BP_ROWS_TOKENS, values_width}, {queries_keys_values, steps, strengths},
               {parameters.decay_rates, parameters.step_biases});
    last_node().cache = state.index;
    last_node().parameters.delta = {parameters.key_heads, parameters.key_size, parameters.order,
                                    parameters.epsilon};
    return y;
}

// ---- What they share ---------------------------------------------------------------------------

void GraphBuilder::check_shape(uint32_t op, ValueId x, bp_value expected) const {
    require(shape(x).rows == expected.rows && width(x) == expected.width, operation_name(op),
            "an input has {} elements for each {}, where {} for each {} are needed", width(x),
            rows_name(shape(x)), expected.width, rows_name(expected));
}

void GraphBuilder::check_vector(uint32_t op, WeightId w, uint32_t length) const {
    check_floats(op, w, length, 1);
}

void GraphBuilder::check_required(uint32_t op, std::initializer_list<WeightId> vectors,
                                  uint32_t length) const {
    for (const WeightId vector : vectors) {
        require(vector.index != BP_NONE, operation_name(op), "a vector of {} is missing", length);
        check_vector(op, vector, length);
    }
}

// Returns the node that wrote `x`, an input of `op` that only `writer_op` can give.
const bp_node &GraphBuilder::writer_of(uint32_t op, ValueId x, uint32_t writer_op) const {
    const auto writer =
        std::ranges::find(graph_.nodes.rbegin(), graph_.nodes.rend(), x.index, &bp_node::output);
    require(writer != graph_.nodes.rend() && writer->op == writer_op, operation_name(op),
            "value {} is not the result of {}", x.index, operation_name(writer_op));
    return *writer;
}

// An optional weight that is absent passes.
void GraphBuilder::check_floats(uint32_t op, WeightId w, uint32_t columns, uint32_t rows) const {
    if (w.index != BP_NONE) {
        check_single(op, w);
        require(info(w).type == BP_TYPE_F32 && info(w).rows == rows && info(w).columns == columns,
                operation_name(op), "{} is {} x {} of {}, where an f32 {} is needed", name(w),
                info(w).columns, info(w).rows, bp_traits(info(w).type).name,
                rows == 1 ? fmt::format("vector of {}", columns)
                          : fmt::format("matrix of {} x {}", columns, rows));
    }
}

void GraphBuilder::check_single(uint32_t op, WeightId matrix) const {
    require(info(matrix).depth == 1, operation_name(op), "{} holds {} matrices, not one",
            name(matrix), info(matrix).depth);
}

const bp_cache_info &GraphBuilder::check_cache(uint32_t op, CacheId cache, uint32_t kind) const {
    const bp_cache_info &stored = graph_.caches.at(cache.index);
    require(stored.kind == kind, operation_name(op), "its cache is of kind {}, not {}", stored.kind,
            kind);
    require(kind != BP_CACHE_LATENT || (stored.head_count == 1 && stored.type == BP_TYPE_F16),
            operation_name(op), "a latent cache has one head of f16");
    return stored;
}

void GraphBuilder::check_norm(uint32_t op, ValueId x, WeightId gain) const {
    check_vector(op, gain, info(gain).columns);
    require(is_multiple(width(x), info(gain).columns), operation_name(op),
            "{} has {} elements, which do not divide a row of {}", name(gain), info(gain).columns,
            width(x));
}

ValueId GraphBuilder::append(uint32_t op, bp_value result, std::initializer_list<ValueId> inputs,
                             std::initializer_list<WeightId> weights) {
    for (const ValueId x : inputs) {
        require(x.index >= graph_.subgraphs.back().first_value, operation_name(op),
                "value {} belongs to another subgraph", x.index);
    }
    const bool has_sampled = !graph_.nodes.empty() && last_node().op == BP_OP_SAMPLE &&
                             last_node().output >= graph_.subgraphs.back().first_value;
    require(!has_sampled, operation_name(op), "it follows sample, which must be the last node");
    bp_node node{.op = op, .output = push(graph_.values, result), .cache = BP_NONE};
    std::ranges::fill(node.inputs, BP_NONE);
    std::ranges::fill(node.weights, BP_NONE);
    std::ranges::transform(inputs, node.inputs, &ValueId::index);
    std::ranges::transform(weights, node.weights, &WeightId::index);
    graph_.nodes.push_back(node);
    return {node.output};
}

} // namespace backplane
