// Graphs as the host owns and builds them. backplane/graph.h defines the operations.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "backplane/graph.h"

namespace backplane {

struct GraphLimits {
    uint32_t max_tokens = 1;
    uint32_t max_selected = 1;
    uint32_t max_sequences = 1;
    uint32_t max_pages = 1; // of one sequence
    uint32_t page_table_count = 1;
};

// An input or output of a subgraph.
struct Port {
    std::string name;
    uint32_t value;
};

// A computation that a step can run. It owns the values from `first_value` up to the next
// subgraph's, and the nodes that write them. A step has a matrix for each port, in this order.
struct Subgraph {
    uint32_t first_value = 0;
    std::vector<Port> inputs;
    std::vector<Port> outputs;

    // Returns the place of that port among the outputs. Throws std::out_of_range if there is none.
    size_t output_index(std::string_view name) const;
};

// One or more subgraphs, which share their weights and caches.
struct Graph {
    GraphLimits limits;
    std::vector<bp_node> nodes;
    std::vector<bp_value> values;
    std::vector<bp_weight_info> weights;
    std::vector<std::string> weight_names; // parallel to `weights`
    std::vector<bp_cache_info> caches;
    std::vector<uint32_t> inputs; // of all subgraphs, as are the outputs
    std::vector<uint32_t> outputs;
    std::vector<Subgraph> subgraphs = std::vector<Subgraph>(1);

    uint32_t subgraph_of(uint32_t value) const;

    // Returns those of `mixed` that are values of the subgraph.
    std::vector<uint32_t> values_in(uint32_t subgraph, std::vector<uint32_t> mixed) const;

    // Returns the value of an output port of the first subgraph.
    uint32_t output(std::string_view name) const;

    // A view is valid until the graph changes. The second has only the tables of this graph.
    bp_graph view() const { return view(nodes, inputs, outputs); }
    bp_graph view(const std::vector<bp_node> &own_nodes, const std::vector<uint32_t> &own_inputs,
                  const std::vector<uint32_t> &own_outputs) const;
};

// "matmul", "rms_norm", ...
std::string_view operation_name(uint32_t op);

// Places in the tables of a graph. One that is left empty stands for none.
struct ValueId {
    uint32_t index = BP_NONE;
};
struct WeightId {
    uint32_t index = BP_NONE;
};
struct CacheId {
    uint32_t index = BP_NONE;
};

struct RopeParameters {
    uint32_t head_size = 0;
    uint32_t pairing = BP_ROPE_ADJACENT;
    float scale = 1;

    // These take the place of the position: a token's coordinates, and which one turns each pair.
    ValueId coordinates;
    WeightId axes;
};

struct AttentionParameters {
    float scale = 1;
    float soft_cap = 0;  // 0 for none
    uint32_t window = 0; // 0 for none
    WeightId sinks;
    ValueId ahead;  // how many later positions each token sees
    ValueId blocks; // the result of `choose_blocks`
};

struct EncoderAttentionParameters {
    uint32_t head_size = 0;
    float scale = 1;
    uint32_t window = 0; // 0 for none
};

// The queries and the key of latent attention each come in two parts, of which RoPE has turned one.
struct LatentAttentionInputs {
    ValueId queries;
    ValueId latent;
    ValueId rotated_queries;
    ValueId rotated_key;
};

struct RoutingParameters {
    uint32_t count = 0;            // of the experts that a token uses
    bool shares_among_all = false; // or among the chosen alone
    WeightId factors;
    bool by_sigmoid = false;
    WeightId choice_biases; // only with the sigmoid
    uint32_t group_count = 1;
    uint32_t chosen_groups = 1;
};

struct ConvolutionParameters {
    uint32_t function = BP_NONE; // BP_ACTIVATION_*
    WeightId biases;
    uint32_t dilation = 1;
};

struct ScanParameters {
    uint32_t groups = 0;
    uint32_t state_size = 0;
    float least_step = 0;
    WeightId decay_rates;
    WeightId step_biases;
    WeightId skips;
};

struct DeltaRuleParameters {
    uint32_t key_heads = 0;
    uint32_t key_size = 0;
    uint32_t order = BP_HEADS_GROUPED;
    float epsilon = 0;
    WeightId decay_rates;
    WeightId step_biases;
};

// Checks the shapes of each node as it is added, so that no plugin has to. Throws
// std::invalid_argument, with the operation and the bad value.
class GraphBuilder {
public:
    explicit GraphBuilder(const GraphLimits &limits = {}) : graph_{.limits = limits} {}

    ValueId input(uint32_t width, uint32_t rows = BP_ROWS_TOKENS, std::string name = {});
    WeightId weight(std::string name, const bp_weight_info &info);
    CacheId cache(const bp_cache_info &info);

    // Returns the value's place among the outputs of its subgraph.
    uint32_t output(ValueId x, std::string name = {});

    // Later nodes and ports belong to a new subgraph. They may use every weight and cache, but no
    // earlier value.
    void begin_subgraph();

    // Adds a subgraph that repeats the first one, with `replacement` in the place of `replaced`.
    void copy_first_subgraph(WeightId replaced, WeightId replacement);

    ValueId embed(WeightId table);
    ValueId embed_positions(WeightId table);
    ValueId embed_rows(WeightId table, ValueId rows);
    ValueId select_rows(ValueId x);
    ValueId slice(ValueId x, uint32_t offset, uint32_t count);
    ValueId add(ValueId a, ValueId b);
    ValueId multiply(ValueId a, ValueId b);
    ValueId scale(ValueId x, float factor);
    ValueId soft_cap(ValueId x, float limit);
    ValueId rms_norm(ValueId x, WeightId gain, float epsilon);
    ValueId group_rms_norm(ValueId x, WeightId gain, uint32_t group_size, float epsilon);
    ValueId layer_norm(ValueId x, WeightId gain, WeightId bias, float epsilon);
    ValueId matmul(ValueId x, WeightId matrix, WeightId bias = {});
    ValueId activation(ValueId x, uint32_t function);
    ValueId gated_activation(ValueId gate, ValueId up, uint32_t function);
    ValueId rope(ValueId x, WeightId frequencies, const RopeParameters &parameters);

    // With empty `keys` and `values`, it reads what an earlier node stored.
    ValueId attention(ValueId queries, ValueId keys, ValueId values, CacheId cache,
                      const AttentionParameters &parameters);

    ValueId encoder_attention(ValueId queries, ValueId keys, ValueId values,
                              const EncoderAttentionParameters &parameters);
    ValueId latent_attention(const LatentAttentionInputs &inputs, CacheId cache, float scale);
    ValueId choose_blocks(ValueId queries, ValueId key, CacheId cache, uint32_t block_size,
                          uint32_t count);
    ValueId head_matmul(ValueId x, WeightId matrices);

    // `kind` is one of BP_POOL_*.
    ValueId pool_rows(ValueId x, uint32_t kind, uint32_t count);

    ValueId clamp(ValueId x, float low, float high);
    ValueId hadamard(ValueId x, uint32_t size, WeightId signs = {}, bool inverse = false);
    ValueId mix_streams(ValueId streams, ValueId factors, uint32_t count);
    ValueId spread_streams(ValueId x, ValueId factors, ValueId streams = {});

    ValueId top_k(ValueId x, uint32_t count);

    // No node of the same subgraph may follow this one.
    ValueId sample(ValueId logits);

    ValueId scale_rows(ValueId x, ValueId factor);
    ValueId clamped_gated_activation(ValueId gate, ValueId up, float limit, float slope);

    ValueId route_experts(ValueId scores, const RoutingParameters &parameters);
    ValueId expert_matmul(ValueId x, ValueId routing, WeightId experts, WeightId biases = {});
    ValueId expert_sum(ValueId x, ValueId routing, WeightId experts, WeightId biases = {});

    ValueId causal_convolution(ValueId x, WeightId taps, CacheId state,
                               const ConvolutionParameters &parameters);
    ValueId selective_scan(ValueId x, ValueId steps, CacheId state,
                           const ScanParameters &parameters);
    ValueId gated_delta_rule(ValueId queries_keys_values, ValueId steps, ValueId strengths,
                             CacheId state, const DeltaRuleParameters &parameters);

    // Lets steps ask for the history of the state of the last node.
    void keep_history() { last_node().flags |= BP_STATE_HISTORY; }

    uint32_t width(ValueId x) const { return shape(x).width; }
    const Graph &graph() const { return graph_; }
    Graph finish() { return std::move(graph_); }

private:
    bp_value shape(ValueId x) const { return graph_.values.at(x.index); }
    const bp_weight_info &info(WeightId w) const { return graph_.weights.at(w.index); }
    const std::string &name(WeightId w) const { return graph_.weight_names.at(w.index); }

    void check_shape(uint32_t op, ValueId x, bp_value expected) const;
    void check_vector(uint32_t op, WeightId w, uint32_t length) const;
    void check_floats(uint32_t op, WeightId w, uint32_t columns, uint32_t rows) const;
    void check_single(uint32_t op, WeightId matrix) const;
    uint32_t check_experts(uint32_t op, ValueId routing, WeightId experts, WeightId biases) const;
    const bp_cache_info &check_cache(uint32_t op, CacheId cache, uint32_t kind) const;
    void check_norm(uint32_t op, ValueId x, WeightId gain) const;
    void check_required(uint32_t op, std::initializer_list<WeightId> vectors,
                        uint32_t length) const;
    const bp_node &writer_of(uint32_t op, ValueId x, uint32_t writer_op) const;

    ValueId append(uint32_t op, bp_value result, std::initializer_list<ValueId> inputs,
                   std::initializer_list<WeightId> weights = {});
    bp_node &last_node() { return graph_.nodes.back(); }

    Graph graph_;
};

} // namespace backplane
