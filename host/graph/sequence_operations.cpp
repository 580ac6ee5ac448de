// GraphBuilder's operations that depend on a token's place in its sequence.
#include <algorithm>
#include <bit>

#include "graph.hpp"
#include "shape_checks.hpp"

namespace backplane {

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

ValueId GraphBuilder::pool_rows(ValueId x, uint32_t kind, uint32_t count) {
    check_shape(BP_OP_POOL_ROWS, x, {BP_ROWS_TOKENS, width(x)});
    require(kind != BP_POOL_JOIN || count > 0, "pool_rows", "it cannot join 0 rows");
    const uint32_t pooled = kind == BP_POOL_JOIN ? count * width(x) : width(x);
    const ValueId y = append(BP_OP_POOL_ROWS, {BP_ROWS_SELECTED, pooled}, {x});
    last_node().parameters.pool = {kind, count};
    return y;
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

} // namespace backplane
