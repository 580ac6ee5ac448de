#include "phases.hpp"

namespace backplane::cuda {
namespace {

// A norm that experts read too is a phase of its own. The router's kernel can do that norm and
// store its result, which saves a launch.
std::vector<plugin::Phase> join_norms_to_routers(const bp_graph &graph,
                                                 std::vector<plugin::Phase> phases) {
    for (size_t i = 0; i + 2 < phases.size(); ++i) {
        const auto *norm = std::get_if<bp_node>(&phases[i].work);
        auto *linear = std::get_if<plugin::FusedLinear>(&phases[i + 1].work);
        if (!norm || norm->op != BP_OP_RMS_NORM || norm->flags != 0 ||
            phases[i].tail.residual != BP_NONE || phases[i].tail.factor != 1 || !linear ||
            linear->norm || linear->input != norm->output || linear->projections.size() != 1) {
            continue;
        }
        const plugin::Projection &router = linear->projections.front();
        const uint32_t width = bp_graph_value(&graph, norm->output)->width;
        if (router.matmul.op == BP_OP_MATMUL && !router.gate && router.residual == BP_NONE &&
            bp_graph_weight(&graph, norm->weights[0])->columns == width &&
            operation_of(phases[i + 2]) == BP_OP_ROUTE_EXPERTS &&
            phases[i + 2].reads.front() == router.output) {
            linear->norm = *norm;
            linear->input = norm->inputs[0];
            phases[i + 1].reads = {linear->input};
            phases[i + 1].writes.push_back(norm->output);
            phases.erase(phases.begin() + static_cast<ptrdiff_t>(i));
        }
    }
    return phases;
}

// In a gated activation of a matmul and a slice, the matmul's kernel can do the work of all three.
void join_sliced_factors(const bp_graph &graph, std::vector<plugin::Phase> &phases,
                         FactorColumns &factor_columns) {
    const auto has_one_reader = [&](uint32_t value) {
        const auto reads = [&](const plugin::Phase &phase) {
            return std::ranges::count(phase.reads, value) != 0;
        };
        return std::ranges::count_if(phases, reads) == 1 &&
               bp_find_port(&graph.outputs, value) == BP_NONE;
    };
    for (size_t i = 0; i + 2 < phases.size(); ++i) {
        if (operation_of(phases[i]) != BP_OP_SLICE || operation_of(phases[i + 1]) != BP_OP_MATMUL ||
            operation_of(phases[i + 2]) != BP_OP_GATED_ACTIVATION) {
            continue;
        }
        const bp_node slice = std::get<bp_node>(phases[i].work);
        const bp_node gated = std::get<bp_node>(phases[i + 2].work);
        auto &linear = std::get<plugin::FusedLinear>(phases[i + 1].work);
        plugin::Projection &projection = linear.projections.front();
        if (is_plain_sum(linear) && projection.residual == BP_NONE &&
            gated.inputs[0] == projection.output && gated.inputs[1] == slice.output &&
            has_one_reader(projection.output) && has_one_reader(slice.output)) {
            projection.activation = gated.parameters.activation.function;
            projection.residual = slice.inputs[0];
            projection.output = gated.output;
            factor_columns[gated.output] = slice.parameters.slice.offset;
            phases[i + 1].reads.push_back(slice.inputs[0]);
            phases[i + 1].writes = {gated.output};
            phases.erase(phases.begin() + static_cast<ptrdiff_t>(i + 2));
            phases.erase(phases.begin() + static_cast<ptrdiff_t>(i));
        }
    }
}

} // namespace

uint32_t operation_of(const plugin::Phase &phase) {
    if (const auto *linear = std::get_if<plugin::FusedLinear>(&phase.work)) {
        return linear->projections.front().matmul.op;
    }
    const auto *node = std::get_if<bp_node>(&phase.work);
    return node ? node->op : uint32_t{BP_OP_ATTENTION};
}

bool is_plain_sum(const plugin::FusedLinear &linear) {
    const plugin::Projection &projection = linear.projections.front();
    return linear.projections.size() == 1 && !projection.gate && !projection.activation;
}

std::vector<plugin::Phase> make_phases(const bp_graph &graph, const plugin::UpdatedNodes &updated,
                                       FactorColumns &factor_columns) {
    std::vector<plugin::Phase> phases = join_norms_to_routers(
        graph,
        updated.fuse(graph,
                     {.experts = true, .clamps = true, .norm_tails = true, .head_norms = true}));
    join_sliced_factors(graph, phases, factor_columns);
    return phases;
}

} // namespace backplane::cuda
