// Routing, and a matmul with experts: sort the choices, gather their inputs, multiply, and mix.
#include "expert_plan.hpp"
#include "launches.hpp"

namespace backplane::cuda {
namespace {

class ExpertLaunch {
public:
    ExpertLaunch(Assembly &assembly, const plugin::Projection &projection)
        : projection_(projection), shape_(assembly.graph, projection.matmul),
          sort_(assembly.kernel("experts", "sort_choices")),
          gather_(assembly.kernel("experts", "gather_inputs")),
          mix_(assembly.kernel("experts", "mix_results")),
          single_(assembly.kernel_for({&projection, 1}, "linear_single",
                                      shape_.sums ? "summed_experts_32x1" : "experts_32x1")),
          narrow_sum_(
              assembly.kernel_for({&projection, 1}, "linear_single", "summed_experts_16x1")),
          small_(assembly.kernel("linear_small", "experts_32x8")),
          large_(assembly.kernel("linear_large", "linear_large")) {
        const auto stack = [&](const bp_node &matmul) {
            PackedMatrix matrices = assembly.weights[matmul.weights[0]]->matrix();
            matrices.bias = assembly.vector(matmul.weights[1]);
            return matrices;
        };
        fixed_ = {.main = stack(projection.matmul),
                  .gate = projection.gate ? stack(*projection.gate) : PackedMatrix{},
                  .activation = activation_of(projection)};
    }

    void operator()(const Frame &frame) const {
        const ValueForms out = frame.value(projection_.output);
        if (out.rows == 0) {
            return;
        }
        // While few choices meet at an expert, sorting them costs more than it saves.
        if (shape_.weights.columns % 4 == 0 &&
            (out.rows == 1 || 4 * out.rows * shape_.chosen <= 3 * shape_.weights.depth)) {
            multiply_single(frame, out);
            return;
        }
        const ExpertPlan plan(shape_, out.rows);
        Routing routing = unsorted(frame);
        routing.batches = frame.workspace<Batch>(plan.batches_offset);
        routing.order = frame.workspace<uint32_t>(plan.order_offset);
        const ValueForms in = gather(frame, plan, routing);

        const float *residual = frame.floats(projection_.residual);
        if (!shape_.sums) {
            multiply(frame, plan, routing, in, out.floats, residual);
            return;
        }
        auto *results = frame.workspace<float>(plan.results_offset);
        multiply(frame, plan, routing, in, results, nullptr);
        frame.session.launch(mix_, {{out.rows, divide_up(out.width, kRowThreads), 1}, kRowThreads},
                             MixArguments{routing, results, residual, out});
    }

private:
    uint32_t slab_count() const { return divide_up(shape_.weights.columns, kSlabColumns); }

    Routing unsorted(const Frame &frame) const {
        return {.routes = frame.floats(projection_.matmul.inputs[1]),
                .expert_count = shape_.weights.depth,
                .chosen = shape_.chosen,
                .choices_per_input = shape_.sums ? 1 : shape_.chosen};
    }

    Matmul matmul(float *results, const float *residual, uint32_t result_count) const {
        Matmul made = fixed_;
        made.residual = residual;
        made.out = {.rows = result_count, .width = shape_.weights.rows};
        made.out.floats = results;
        return made;
    }

    // The matmul itself reads the floats and sums the experts.
    void multiply_single(const Frame &frame, const ValueForms &out) const {
        LinearArguments arguments{
            .matmuls = {matmul(out.floats, frame.floats(projection_.residual), out.rows)},
            .row = {.floats = frame.floats(projection_.matmul.inputs[0]),
                    .width = shape_.weights.columns},
            .tokens = out.rows,
            .slab_count = slab_count(),
            .routing = unsorted(frame)};
        // A sum for one token takes narrow blocks, unless only some multiprocessors would get two.
        const uint32_t tiles = divide_up(shape_.weights.rows, kTileRows);
        const uint32_t multiprocessors = frame.session.card().multiprocessors();
        const bool narrow = shape_.sums && out.rows == 1 &&
                            (tiles <= multiprocessors || tiles > 2 * multiprocessors);
        const LaunchShape shape = shape_single(arguments, narrow ? kTileRows : 2 * kTileRows,
                                               shape_.chosen, shape_.sums, frame.session.card());
        frame.session.launch(narrow ? narrow_sum_ : single_, shape, arguments);
    }

    // Sorts the choices into batches, and makes the operand.
    ValueForms gather(const Frame &frame, const ExpertPlan &plan, const Routing &routing) const {
        const SortArguments sort{routing, plan.choice_count, plan.batch_size, plan.batch_count};
        const auto sort_bytes = static_cast<uint32_t>(sizeof(uint32_t) * shape_.weights.depth);
        const bool by_batch = plan.batch_size == kBlockTokens;
        if (by_batch) {
            frame.session.launch(sort_, {{1, 1, 1}, kSortThreads, sort_bytes}, sort);
        }
        ValueForms in{.rows = plan.operand_rows, .width = shape_.weights.columns};
        frame.place_operand(in, frame.plan.workspace_offset);
        const uint32_t blocks = divide_up(in.rows, 8U);
        frame.session.launch(
            gather_,
            by_batch
                ? LaunchShape{{blocks, 1, 1}, std::min(slab_count(), kMaxGatherWarps) * kWarpSize}
                : LaunchShape{{blocks + 1, 1, 1}, kMaxGatherWarps * kWarpSize, sort_bytes},
            GatherArguments{.sort = sort,
                            .in = frame.floats(projection_.matmul.inputs[0]),
                            .rows = plan.input_rows,
                            .width = shape_.weights.columns,
                            .operand = frame.workspace<uint32_t>(),
                            .scales = in.scales,
                            .by_batch = by_batch});
        return in;
    }

    void multiply(const Frame &frame, const ExpertPlan &plan, const Routing &routing,
                  const ValueForms &in, float *results, const float *residual) const {
        LinearArguments arguments{.matmuls = {matmul(results, residual, plan.choice_count)},
                                  .operand = in.operand,
                                  .scales = in.scales,
                                  .tokens = plan.batch_size,
                                  .slab_count = slab_count(),
                                  .routing = routing};
        const bool is_large = plan.batch_size == kBlockTokens;
        const LaunchShape shape = is_large ? shape_large(arguments, plan.batch_count, large_)
                                           : shape_small(arguments, 2 * kTileRows, plan.batch_count,
                                                         frame.session.card(), small_);
        frame.session.launch(is_large ? large_ : small_, shape, arguments);
    }

    plugin::Projection projection_;
    ExpertShape shape_;
    Matmul fixed_{};
    Kernel sort_;
    Kernel gather_;
    Kernel mix_;
    Kernel single_;
    Kernel narrow_sum_;
    Kernel small_;
    Kernel large_;
};

} // namespace

Launch expert_matmuls(Assembly &assembly, const plugin::FusedLinear &fused) {
    return ExpertLaunch(assembly, fused.projections.front());
}

Launch routing(Assembly &assembly, const bp_node &node) {
    const auto &parameters = node.parameters.routing;
    const RouteArguments fixed{.factors = assembly.vector(node.weights[0]),
                               .choice_biases = assembly.vector(node.weights[1]),
                               .expert_count = assembly.plan.values[node.inputs[0]].shape.width,
                               .chosen = parameters.count,
                               .group_count =
                                   node.flags & BP_ROUTE_BY_GROUPS ? parameters.group_count : 0,
                               .chosen_groups = parameters.chosen_groups,
                               .shares_among_all = (node.flags & BP_SHARES_AMONG_ALL) != 0,
                               .by_sigmoid = (node.flags & BP_ROUTE_BY_SIGMOID) != 0};
    const bool is_general = fixed.by_sigmoid || fixed.group_count != 0;
    const uint32_t shared_bytes = is_general ? sizeof(float) * fixed.expert_count : 0;
    return [=, kernel = assembly.kernel("router", is_general ? "route_general" : "route")](
               const Frame &frame) {
        const ValueForms scores = frame.value(node.inputs[0]);
        RouteArguments arguments = fixed;
        arguments.scores = scores.floats;
        arguments.routes = frame.value(node.output).floats;
        frame.session.launch(kernel, {{scores.rows, 1, 1}, kWarpSize, shared_bytes}, arguments);
    };
}

} // namespace backplane::cuda
