// A linear phase: its input as an f16 operand, then its matmuls, up to four in one launch.
#include "launches.hpp"

namespace backplane::cuda {
namespace {

struct PlannedMatmul {
    PackedMatrix main;
    PackedMatrix gate;
    Activation activation;
    uint32_t residual;
    uint32_t output;         // BP_NONE for the A of updates
    Expansion expansions[2]; // of the two matrices
};

// Returns the number of blocks in all.
uint32_t deal_rows(LinearArguments &arguments, uint32_t rows, uint32_t gated_rows) {
    uint32_t total = 0;
    for (Matmul &matmul : arguments.matmuls) {
        matmul.block_count = divide_up(matmul.out.width, matmul.gate.tiles ? gated_rows : rows);
        total += matmul.block_count;
    }
    return total;
}

// For small blocks of the most warps.
uint32_t room(const Card &card) {
    return 2 * card.multiprocessors();
}

// A block for one token has room for the sums of so many warps with a unit each.
constexpr uint32_t kMaxSingleSlots = 128;

// Returns the bits of the largest team for one token that does not lengthen any warp's share of
// slabs.
uint32_t team_bits(uint32_t warps, uint32_t units, uint32_t slab_count, bool is_gated) {
    const auto longest_share = [&](uint32_t bits) {
        return divide_up(units, warps >> bits) * divide_up(slab_count, 1U << bits);
    };
    const uint32_t largest =
        std::min({warps / (is_gated ? 2 : 1), slab_count, kMaxSingleSlots / units});
    uint32_t best = 0;
    for (uint32_t bits = 1; 1U << bits <= largest; ++bits) {
        best = longest_share(bits) <= longest_share(best) ? bits : best;
    }
    return best;
}

Kernel single_kernel(const Assembly &assembly, const plugin::FusedLinear &fused,
                     const std::string &name) {
    return assembly.kernel_for(fused.projections, "linear_single", name,
                               assembly.plan.updated.any_of(fused) ? "_updated" : "");
}

// What the updates of a phase share.
struct Reduction {
    uint32_t rank;
    uint32_t mask;
    uint32_t phase; // see Updates
    Kernel of_octets;
};

class LinearLaunch {
public:
    LinearLaunch(Assembly &assembly, const plugin::FusedLinear &fused)
        : input_(fused.input), normalizes_(fused.norm.has_value()),
          normalize_(assembly, fused.norm), single_{single_kernel(assembly, fused, "linear_16x1"),
                                                    single_kernel(assembly, fused, "linear_32x1")},
          octet_{assembly.kernel("linear_small", "linear_16x8"),
                 assembly.kernel("linear_small", "linear_32x8")},
          two_octets_(assembly.kernel("linear_small", "linear_16x16")),
          four_octets_(assembly.kernel("linear_small", "linear_32x32")),
          medium_(assembly.kernel("linear_large", "linear_medium")),
          large_(assembly.kernel("linear_large", "linear_large")),
          large_fp8_(assembly.kernel("linear_large", "linear_large_fp8")),
          narrow_(assembly.kernel("rows", "narrow_operand")),
          join_(assembly.kernel("linear_large", "join_splits")),
          score_(assembly.kernel_for(fused.projections, "router", "score_experts")),
          score_halves_(assembly.kernel_for(fused.projections, "router", "score_halves")) {
        const auto factor = [&](const bp_node &matmul) {
            Weight &weight = *assembly.weights[matmul.weights[0]];
            PackedMatrix made = weight.matrix();
            made.bias = assembly.vector(matmul.weights[1]);
            made.bias_norm = assembly.norm(matmul.weights[1]);
            has_usual_layouts_ &= is_usual(made.layout);
            takes_fp8_ &= takes_fp8(weight.info());
            return made;
        };
        const auto expansion = [&](const bp_node &matmul) {
            const plugin::Update *update = assembly.plan.updated.of(matmul);
            return update ? assembly.weights[update->expansion]->expansion() : Expansion{};
        };
        if (const plugin::Update *update = assembly.plan.updated.any_of(fused)) {
            Weight &weight = *assembly.weights[update->reduction];
            reduction_ = {weight.info().rows, update->mask,
                          static_cast<uint32_t>(assembly.launches.size()),
                          assembly.kernel("reduction", "reduce_octets")};
            matmuls_.push_back({weight.matrix(), {}, {BP_NONE}, BP_NONE, BP_NONE});
            takes_fp8_ = false;
        }
        for (const plugin::Projection &projection : fused.projections) {
            auto &kind = scores_experts(assembly.plan.values, projection) ? routers_ : matmuls_;
            kind.push_back(
                {.main = factor(projection.matmul),
                 .gate = projection.gate ? factor(*projection.gate) : PackedMatrix{},
                 .activation = activation_of(projection),
                 .residual = projection.residual,
                 .output = projection.output,
                 .expansions = {expansion(projection.matmul),
                                projection.gate ? expansion(*projection.gate) : Expansion{}}});
        }

        // The routers' kernel and that for one token can each do an RMS norm, but cannot share one.
        if (fused.norm && fused.norm->op == BP_OP_RMS_NORM &&
            (routers_.empty() || matmuls_.empty())) {
            own_norm_ = RowInput{.gain = assembly.vector(fused.norm->weights[0]),
                                 .epsilon = fused.norm->parameters.norm.epsilon};
            normalized_ =
                assembly.plan.values[fused.norm->output].is_stored ? fused.norm->output : BP_NONE;
        }
    }

    void operator()(const Frame &frame) const {
        ValueForms in = frame.value(input_);
        const float *floats = std::exchange(in.floats, nullptr);
        const bool is_single = in.rows == 1 && in.width % 4 == 0;
        const bool is_small = in.rows <= kMaxSmallTokens;
        const bool launches_norm = normalizes_ && !(own_norm_ && (is_single || matmuls_.empty()));
        const bool needs_operand = !is_single && !in.operand && !matmuls_.empty();
        if (launches_norm && (is_single || !routers_.empty())) {
            in.floats = routers_.empty() ? frame.workspace<float>()
                                         : frame.scratch<float>(frame.plan.normalized_offset);
        }
        if (needs_operand) {
            frame.place_operand(in, frame.plan.workspace_offset);
        }
        const bool is_fp8 =
            takes_fp8_ && large_fp8_.has_fp8 && in.operand && in.rows > kBlockTokens / 2;
        const bool norm_narrows = is_fp8 && needs_operand && normalize_.can_write_fp8(in);
        if (launches_norm || needs_operand) {
            normalize_(frame, floats, in, norm_narrows);
        }
        if (is_fp8 && !norm_narrows) {
            in = narrowed(frame, in);
        }
        RowInput row = own_norm_.value_or(RowInput{});
        row.floats = launches_norm ? in.floats : floats;
        row.width = in.width;

        const auto matmul_of = [&](const PlannedMatmul &planned) {
            Matmul made{.main = planned.main,
                        .gate = planned.gate,
                        .activation = planned.activation,
                        .residual = frame.floats(planned.residual),
                        .out = planned.output == BP_NONE ? ValueForms{.width = reduction_->rank}
                                                         : frame.value(planned.output)};
            if (const auto &columns = frame.plan.factor_columns; columns.contains(planned.output)) {
                made.residual += columns.at(planned.output);
                made.factor_stride = frame.value(planned.residual).width;
            }
            return made;
        };

        for (const PlannedMatmul &router : routers_) {
            launch_router(frame.session,
                          {matmul_of(router), row,
                           normalized_ == BP_NONE ? nullptr : frame.value(normalized_).floats});
        }
        LinearArguments common{.operand = in.operand,
                               .scales = in.scales,
                               .row = row,
                               .tokens = in.rows,
                               .slab_count = divide_up(in.width, kSlabColumns)};
        size_t first = 0;
        if (reduction_) {
            common.updates = {.rank = reduction_->rank,
                              .parts = 1,
                              .mask = frame.floats(reduction_->mask),
                              .phase = reduction_->phase,
                              .step_stamp = frame.stamp,
                              .stamped = frame.stamped};
            if (!is_single) {
                launch_reduction(frame, common, matmuls_[first++].main);
            }
        }
        for (; in.rows > 0 && first < matmuls_.size(); first += kMaxMatmuls) {
            LinearArguments arguments = common;
            arguments.updates.reduces = matmuls_[first].output == BP_NONE;
            for (size_t i = 0; i < std::min<size_t>(kMaxMatmuls, matmuls_.size() - first); ++i) {
                arguments.matmuls[i] = matmul_of(matmuls_[first + i]);
                std::ranges::copy(matmuls_[first + i].expansions, arguments.updates.expansions[i]);
            }
            if (is_single) {
                launch_single(frame.session, arguments);
                common.updates.parts = arguments.updates.parts;
            } else if (is_small) {
                launch_small(frame.session, arguments);
            } else {
                launch_large(frame, arguments, is_fp8);
            }
        }
    }

private:
    // As one of the other matmuls, A would be a few blocks that all the others wait for.
    void launch_reduction(const Frame &frame, LinearArguments &common,
                          const PackedMatrix &matrix) const {
        Updates &updates = common.updates;
        const uint32_t octets = divide_up(common.tokens, 8U);
        const uint32_t tiles = divide_up(updates.rank, kTileRows);
        updates.parts = reduction_parts(octets * tiles, common.slab_count,
                                        frame.session.card().multiprocessors());
        updates.reduced = frame.scratch<ReducedOctet>(frame.plan.reduced_offset);
        updates.octet_count = octets;
        frame.session.launch(
            reduction_->of_octets, {{octets, updates.parts, tiles}, kReductionWarps * kWarpSize},
            ReductionArguments{updates, matrix, common.operand, common.tokens <= kMaxSmallTokens,
                               common.tokens, common.slab_count});
    }

    void launch_router(Session &session, ScoreArguments arguments) const {
        // A block takes its tokens one after another, so it has several only once the card is full.
        const ValueForms &out = arguments.matmul.out;
        const uint32_t tiles = divide_up(out.width, kTileRows);
        const uint32_t multiprocessors = session.card().multiprocessors();
        arguments.block_tokens =
            std::clamp(divide_up(out.rows * tiles, multiprocessors), 1U, kScoredTokens);
        const uint32_t halves = 2 * out.rows * tiles <= multiprocessors ? 2 : 1;
        const uint32_t warps = std::min(halves == 2 ? kMaxScoreWarps : kMaxSmallWarps,
                                        divide_up(arguments.in.width, kSlabColumns));
        session.launch(
            halves == 2 ? score_halves_ : score_,
            {{divide_up(out.rows, arguments.block_tokens), halves * tiles, 1}, warps * kWarpSize},
            arguments);
    }

    // Two tiles share their reads of the input, unless that leaves multiprocessors short of work.
    void launch_single(Session &session, LinearArguments &arguments) const {
        const bool narrow = deal_rows(arguments, kTileRows, kTileRows) <= 2 * room(session.card());
        const LaunchShape shape =
            shape_single(arguments, narrow ? kTileRows : 2 * kTileRows, 1, false, session.card());
        session.launch(single_[narrow ? 0 : 1], shape, arguments);
    }

    void launch_small(Session &session, LinearArguments &arguments) const {
        // Two tiles share their loads of the operand, unless blocks of one can all run at once.
        // With 9 to 16 tokens, one tile is faster since twice the warps then have registers.
        const uint32_t tokens = arguments.tokens;
        const bool narrow =
            tokens <= 8 ? deal_rows(arguments, kTileRows, kTileRows) <= 4 * room(session.card())
                        : tokens <= 16;
        const Kernel &kernel = tokens > 16  ? four_octets_
                               : tokens > 8 ? two_octets_
                                            : octet_[narrow ? 0 : 1];
        const LaunchShape shape =
            shape_small(arguments, narrow ? kTileRows : 2 * kTileRows, 1, session.card(), kernel);
        session.launch(kernel, shape, arguments);
    }

    // The operand of FP8 lies in the workspace, after the room for one of f16.
    ValueForms narrowed(const Frame &frame, const ValueForms &in) const {
        ValueForms out = in;
        frame.place_operand(out, frame.plan.workspace_offset + operand_bytes(in.rows, in.width));
        frame.session.launch(
            narrow_, {{divide_up(in.rows, 8U), 1, 1}, kNarrowThreads},
            NarrowArguments{in, reinterpret_cast<uint32_t *>(out.operand), out.scales});
        return out;
    }

    bool is_medium(const LinearArguments &arguments) const {
        return arguments.tokens <= kMediumTokens && has_usual_layouts_;
    }

    void launch_large(const Frame &frame, LinearArguments &arguments, bool is_fp8) const {
        const Kernel &kernel = is_fp8 ? large_fp8_ : is_medium(arguments) ? medium_ : large_;
        LaunchShape shape =
            shape_large(arguments, divide_up(arguments.tokens, kBlockTokens), large_);
        if (is_medium(arguments) && kernel.is_hopper) { // Its stages are half as large.
            shape.shared_bytes /= kBlockTokens / kMediumTokens;
        }
        shape.grid[2] = matmul_splits(shape.grid[0] * shape.grid[1], arguments.slab_count,
                                      frame.session.card().multiprocessors());
        arguments.partial_sums = frame.scratch<float>(frame.plan.partial_sums_offset);
        arguments.split_count = shape.grid[2];

        // Hopper's kernel is the one with a warp for each tile. Its blocks can share their tokens,
        // which pays where weights of 16 bits or more leave the L2 cache no time.
        shape.is_paired = shape.threads == kLargeTiles * kWarpSize && shape.grid[0] >= 4 &&
                          shape.grid[1] % 2 == 0 &&
                          !formats::is_quantized(arguments.matmuls[0].main.layout);
        frame.session.launch(kernel, shape, arguments);
        if (arguments.split_count > 1) {
            join_splits(frame, arguments, shape.grid[1]);
        }
    }

    // Beside the medium matmul, two small kernels are quicker than a norm that does both jobs.
    void join_splits(const Frame &frame, const LinearArguments &arguments, uint32_t blocks) const {
        if (!frame.plan.values[matmuls_.back().output].is_summed_by_norm || is_medium(arguments)) {
            frame.session.launch(
                join_, {{divide_up(arguments.tokens, kJoinTokens), blocks, 1}, kJoinThreads},
                arguments);
            return;
        }
        const Matmul &matmul = arguments.matmuls[0];
        frame.deferred = {.parts = arguments.partial_sums,
                          .count = arguments.split_count,
                          .pitch = blocks * kLargeRows,
                          .bias = matmul.main.bias,
                          .residual = matmul.residual,
                          .sums = matmul.out};
    }

    uint32_t input_;
    bool normalizes_;
    bool takes_fp8_ = true; // as all its matrices do
    bool has_usual_layouts_ = true;
    Normalizer normalize_;
    std::optional<RowInput> own_norm_;
    uint32_t normalized_ = BP_NONE; // the result of that norm, if later phases read it
    std::optional<Reduction> reduction_;
    std::vector<PlannedMatmul> matmuls_; // with a reduction, its A comes first
    std::vector<PlannedMatmul> routers_;
    std::array<Kernel, 2> single_; // both for blocks of one tile and of two
    std::array<Kernel, 2> octet_;
    Kernel two_octets_;
    Kernel four_octets_;
    Kernel medium_;
    Kernel large_;
    Kernel large_fp8_;
    Kernel narrow_;
    Kernel join_;
    Kernel score_;
    Kernel score_halves_;
};

} // namespace

LaunchShape shape_single(LinearArguments &arguments, uint32_t rows, uint32_t choices, bool sums,
                         const Card &card) {
    uint32_t slabs = 0;
    bool is_gated = false;
    for (const Matmul &matmul : arguments.matmuls) {
        slabs +=
            divide_up(matmul.out.width, rows) * (matmul.gate.tiles ? 2 : 1) * arguments.slab_count;
        is_gated |= matmul.gate.tiles != nullptr;
    }

    // Blocks of half a multiprocessor leave room for the next kernel, but two may land on the same
    // one while others idle. That costs most where each warp has a few slabs, so there blocks are
    // whole.
    const double share =
        1.0 * slabs * choices * arguments.tokens / (kMaxSmallWarps * card.multiprocessors());
    const bool is_whole = share > 1.5 && share <= (choices > 1 && arguments.tokens == 1 ? 8 : 5);
    const uint32_t warps = is_whole ? kMaxSingleWarps : kMaxSmallWarps;

    // Blocks grow until all of them run at once, but a thread finishes at most one row.
    SingleShape &shape = arguments.single;
    const uint32_t apart = sums ? 1 : choices;
    const auto deal = [&] {
        uint32_t blocks = deal_rows(arguments, shape.groups * rows, shape.groups * rows);
        if (Matmul &first = arguments.matmuls[0]; arguments.updates.reduces) {
            blocks -= std::exchange(first.block_count, arguments.updates.parts *
                                                           divide_up(first.out.width, kTileRows));
            blocks += first.block_count;
        }
        return blocks;
    };
    shape.groups = 1;
    while (!sums && shape.groups * rows < warps * kWarpSize &&
           apart * arguments.tokens * deal() * warps > kMaxSingleWarps * card.multiprocessors()) {
        ++shape.groups;
    }

    // The A of updates takes the room that is left.
    if (uint32_t &parts = arguments.updates.parts; arguments.updates.reduces) {
        parts = std::min(kMaxSingleParts, divide_up(arguments.slab_count, kMaxSmallWarps));
        while (parts > 1 && deal() * warps > kMaxSingleWarps * card.multiprocessors()) {
            --parts;
        }
    }

    const uint32_t units = sums ? choices : shape.groups * (is_gated ? 2 : 1);
    shape.team_bits = team_bits(warps, units, arguments.slab_count, is_gated);
    const uint32_t turns = divide_up(arguments.slab_count, 1U << shape.team_bits);
    const uint32_t slots = units << shape.team_bits;
    constexpr uint32_t kMaxKeptInputs = 4; // which every card has shared memory for
    shape.kept_inputs = !sums && slots > warps && turns <= kMaxKeptInputs ? turns : 0;
    return {{deal(), apart, arguments.tokens},
            warps * kWarpSize,
            warps * std::max(shape.kept_inputs, 1U) * kInputSlabBytes +
                static_cast<uint32_t>(sizeof(float)) * slots * rows};
}

LaunchShape shape_small(LinearArguments &arguments, uint32_t rows, uint32_t batches,
                        const Card &card, const Kernel &kernel) {
    const uint32_t blocks = deal_rows(arguments, rows, rows);

    // With blocks to spare, smaller ones overlap each other's start and end.
    const uint32_t resident =
        (arguments.tokens > 16 ? 1 : 2) * kMaxSmallWarps; // on a multiprocessor
    const uint32_t share =
        arguments.routing.routes
            ? std::bit_floor(resident * card.multiprocessors() / (blocks * batches))
            : resident / divide_up(blocks, card.multiprocessors()) / 2 * 2; // for two teams

    // A warp needs a few slabs to make up for its start, and a sum of experts has short rows.
    const uint32_t least = arguments.routing.routes && !arguments.matmuls[0].gate.tiles ? 2 : 4;
    const auto warp_bytes = static_cast<uint32_t>(sizeof(float) * arguments.tokens * rows);
    const uint32_t warps =
        std::min({std::clamp(share, least, kMaxSmallWarps), 2 * arguments.slab_count,
                  std::bit_floor(kernel.max_shared_bytes / warp_bytes)});
    return {{blocks, batches, 1}, warps * kWarpSize, warps * warp_bytes};
}

LaunchShape shape_large(LinearArguments &arguments, uint32_t batches, const Kernel &kernel) {
    const uint32_t blocks = deal_rows(arguments, kLargeRows, kLargeRows / 2);
    arguments.stage_count = stage_count(kernel, kLargeStageBytes);
    LaunchShape shape{
        {batches, blocks, 1}, kernel.max_threads, arguments.stage_count * kLargeStageBytes};
    if (arguments.routing.routes) {
        std::swap(shape.grid[0], shape.grid[1]);
    }
    return shape;
}

void add_launches(Assembly &assembly, const plugin::FusedLinear &fused) {
    assembly.launches.push_back(plugin::uses_experts(fused.projections.front().matmul)
                                    ? expert_matmuls(assembly, fused)
                                    : LinearLaunch(assembly, fused));
}

} // namespace backplane::cuda
