// Routing, and a matmul with experts: sort the choices, gather their inputs, multiply, and mix.
#include "expert_plan.hpp"
#include "launches.hpp"

namespace backplane::cuda {
namespace {

// About what the memory delivers while experts are chosen, and well within the L2 cache.
constexpr size_t kEarlyBytes = 16 << 20;

class ExpertLaunch {
public:
    ExpertLaunch(Assembly &assembly, const plugin::Projection &projection)
        : projection_(projection), shape_(assembly.graph, projection.matmul),
          sort_(assembly.kernel("experts", "sort_choices")),
          convert_(assembly.kernel("experts", "convert_inputs")),
          gather_(assembly.kernel("experts", "gather_inputs")),
          mix_(assembly.kernel("experts", "mix_results")),
          single_(assembly.kernel_for({&projection, 1}, "linear_single",
                                      shape_.sums ? "summed_experts_32x1" : "experts_32x1")),
          narrow_sum_(
              assembly.kernel_for({&projection, 1}, "linear_single", "summed_experts_16x1")),
          small_(assembly.kernel("linear_small", "experts_32x8")),
          large_(assembly.kernel("linear_large", "linear_large")) {
        const auto is_made_for_fp8 = [&](const bp_node &matmul) {
            return takes_fp8(assembly.weights[matmul.weights[0]]->info());
        };
        if (large_.has_fp8 && is_made_for_fp8(projection.matmul) &&
            (!projection.gate || is_made_for_fp8(*projection.gate))) {
            large_ = assembly.kernel("linear_large", "linear_large_fp8");
            is_large_fp8_ = true;
        }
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
        routing.batches = frame.scratch<Batch>(frame.plan.batches_offset);
        routing.order = frame.workspace<uint32_t>(plan.order_offset);
        const ValueForms in = gather(frame, plan, routing);

        const float *residual = frame.floats(projection_.residual);
        if (!shape_.sums) {
            multiply(frame, plan, routing, in, out.floats, residual);
            return;
        }
        auto *results = frame.workspace<float>(plan.results_offset);
        multiply(frame, plan, routing, in, results, nullptr);
        const Terms terms{results, shape_.chosen, out.width, routing.routes,
                          nullptr, residual,      out};
        if (out.rows > 1 && frame.plan.values[projection_.output].is_summed_by_norm) {
            frame.deferred = terms;
            return;
        }
        frame.session.launch(
            mix_, {{out.rows, divide_up(out.width, 8 * kRowThreads), 1}, kRowThreads}, terms);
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
        ValueForms in{.rows = plan.operand_rows, .width = shape_.weights.columns};
        frame.place_operand(in, frame.plan.workspace_offset);
        in.is_small = plan.batch_size == kSmallBatch;
        const GatherArguments arguments{sort, frame.floats(projection_.matmul.inputs[0]), in,
                                        is_large_fp8_};
        if (plan.batch_size == kBlockTokens) {
            frame.session.launch(sort_, {{1, 1, 1}, kSortThreads, sort_bytes}, sort);
            frame.session.launch(
                gather_, {{in.rows / 8, 1, 1}, std::min(slab_count(), kMaxGatherWarps) * kWarpSize},
                arguments);
        } else {
            frame.session.launch(
                convert_,
                {{in.rows + 1, 1, 1}, std::max(row_threads(in.width), kRowThreads), sort_bytes},
                arguments);
        }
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
        const size_t expert_bytes = size_t{fixed_.main.tile_bytes + fixed_.gate.tile_bytes} *
                                    divide_up(shape_.weights.rows, kTileRows);
        arguments.early_batches = static_cast<uint32_t>(kEarlyBytes / expert_bytes);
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
    Kernel convert_;
    Kernel gather_;
    Kernel mix_;
    Kernel single_;
    Kernel narrow_sum_;
    Kernel small_;
    Kernel large_;
    bool is_large_fp8_ = false;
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
