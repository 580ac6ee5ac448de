// A linear phase: its input as an f16 operand, then its products, up to three in one launch.
#include "launches.hpp"

namespace backplane::cuda {
namespace {

// A matrix with its bias. One that is streamed has no tiles until a step brings them.
struct Factor {
    PackedMatrix packed{};
    Weight *streamed = nullptr;
};

struct PlannedProduct {
    Factor main;
    Factor gate;
    Activation activation;
    uint32_t residual;
    uint32_t output;
};

// Returns the number of blocks in all.
uint32_t deal_rows(LinearArguments &arguments, uint32_t rows, uint32_t gated_rows) {
    uint32_t total = 0;
    for (Product &product : arguments.products) {
        product.block_count = divide_up(product.out.width, product.gate.tiles ? gated_rows : rows);
        total += product.block_count;
    }
    return total;
}

// For small blocks of the most warps.
uint32_t room(const Card &card) {
    return 2 * card.multiprocessors();
}

// Returns the input if the kernel for one token should read it as floats, and do any norm itself.
// Each block then repeats that work, which pays only while all of them run at once.
std::optional<RowInput> row_input(const Assembly &assembly, const plugin::FusedLinear &fused) {
    const uint32_t width = assembly.plan.values[fused.input].shape.width;
    uint32_t blocks = 0;
    for (const plugin::Projection &projection : fused.projections) {
        if (scores_experts(assembly.plan.values, projection)) {
            return {};
        }
        blocks += divide_up(assembly.plan.values[projection.output].shape.width, 2 * kTileRows);
    }
    if (assembly.plan.values[fused.input].is_operand || width % kSlabColumns != 0 ||
        width > kMostRowSlabs * kSlabColumns || blocks > 2 * room(assembly.session.card()) ||
        (fused.norm && fused.norm->op != BP_OP_RMS_NORM)) {
        return {};
    }
    return fused.norm ? RowInput{.gain = assembly.vector(fused.norm->weights[0]),
                                 .epsilon = fused.norm->parameters.norm.epsilon}
                      : RowInput{};
}

class LinearLaunch {
public:
    LinearLaunch(Assembly &assembly, const plugin::FusedLinear &fused)
        : input_(fused.input), normalizes_(fused.norm.has_value()),
          normalize_(make_normalizer(assembly, fused.norm)), row_(row_input(assembly, fused)),
          single_{assembly.kernel("linear_single", "linear_16x1"),
                  assembly.kernel("linear_single", "linear_32x1")},
          octet_{assembly.kernel("linear_small", "linear_16x8"),
                 assembly.kernel("linear_small", "linear_32x8")},
          two_octets_(assembly.kernel("linear_small", "linear_16x16")),
          four_octets_(assembly.kernel("linear_small", "linear_32x32")),
          large_(assembly.kernel("linear_large", "linear_large")),
          score_(assembly.kernel("router", "score_experts")) {
        const auto factor = [&](const bp_node &matmul) {
            Weight *weight = assembly.weights[matmul.weights[0]];
            Factor made = Weight::is_streamed(weight->info()) ? Factor{.streamed = weight}
                                                              : Factor{.packed = weight->matrix()};
            made.packed.bias = assembly.vector(matmul.weights[1]);
            made.packed.bias_norm = assembly.norm(matmul.weights[1]);
            assembly.streams |= made.streamed != nullptr;
            return made;
        };
        for (const plugin::Projection &projection : fused.projections) {
            auto &kind = scores_experts(assembly.plan.values, projection) ? routers_ : products_;
            kind.push_back({.main = factor(projection.matmul),
                            .gate = projection.gate ? factor(*projection.gate) : Factor{},
                            .activation = activation_of(projection),
                            .residual = projection.residual,
                            .output = projection.output});
        }
    }

    void operator()(const Frame &frame) const {
        ValueForms in = frame.value(input_);
        const float *floats = std::exchange(in.floats, nullptr);
        if (normalizes_ && !routers_.empty()) {
            in.floats = frame.scratch<float>(frame.plan.normalized_offset);
        }
        RowInput row{};
        if (in.rows == 1 && row_) {
            row = *row_;
            row.floats = floats;
        } else if (normalizes_ || (!in.operand && !products_.empty())) {
            frame.place_operand(in, frame.plan.workspace_offset);
            normalize_(frame, floats, in);
        }

        size_t stream_offset = frame.plan.stream_offset;
        const auto matrix_of = [&](const Factor &factor) {
            if (!factor.streamed) {
                return factor.packed;
            }
            PackedMatrix matrix =
                factor.streamed->load_into(frame.session.scratch().address(stream_offset));
            matrix.bias = factor.packed.bias;
            matrix.bias_norm = factor.packed.bias_norm;
            stream_offset += Weight::matrix_bytes(factor.streamed->info());
            return matrix;
        };
        const auto product_of = [&](const PlannedProduct &planned) {
            return Product{.main = matrix_of(planned.main),
                           .gate = matrix_of(planned.gate),
                           .activation = planned.activation,
                           .residual = frame.floats(planned.residual),
                           .out = frame.value(planned.output)};
        };

        for (const PlannedProduct &router : routers_) {
            launch_router(frame.session,
                          {product_of(router), normalizes_ ? in.floats : floats, in.width});
        }
        for (size_t first = 0; in.rows > 0 && first < products_.size(); first += kMostProducts) {
            LinearArguments arguments{.operand = in.operand,
                                      .scales = in.scales,
                                      .row = row,
                                      .tokens = in.rows,
                                      .slab_count = divide_up(in.width, kSlabColumns)};
            for (size_t i = 0; i < std::min<size_t>(kMostProducts, products_.size() - first); ++i) {
                arguments.products[i] = product_of(products_[first + i]);
            }
            if (in.rows <= kMostSmallTokens) {
                launch_small(frame.session, arguments);
            } else {
                launch_large(frame, arguments);
            }
        }
    }

private:
    void launch_router(Session &session, const ScoreArguments &arguments) const {
        const ValueForms &out = arguments.product.out;
        const uint32_t warps = std::min(kMostSmallWarps, divide_up(arguments.width, kSlabColumns));
        session.launch(score_,
                       {{divide_up(out.rows, kScoredTokens), divide_up(out.width, kTileRows), 1},
                        warps * kWarpSize},
                       arguments);
    }

    void launch_small(Session &session, LinearArguments &arguments) const {
        // Two tiles share their loads of the operand, unless that leaves multiprocessors short of
        // work. With 9 to 16 tokens, one tile is faster since twice the warps then have registers.
        const uint32_t tokens = arguments.tokens;
        const bool narrow = tokens <= 8
                                ? deal_rows(arguments, kTileRows, kTileRows) <= room(session.card())
                                : tokens <= 16;
        LaunchShape shape =
            shape_small(arguments, narrow ? kTileRows : 2 * kTileRows, 1, session.card());
        if (tokens == 1) {
            shape.shared_bytes = arguments.row.floats ? sizeof(uint16_t) * kSlabColumns *
                                                            round_up(arguments.slab_count, 8U)
                                                      : 0;
        }
        const Kernel &kernel = tokens > 16  ? four_octets_
                               : tokens > 8 ? two_octets_
                                            : (tokens > 1 ? octet_ : single_)[narrow ? 0 : 1];
        session.launch(kernel, shape, arguments);
    }

    void launch_large(const Frame &frame, LinearArguments &arguments) const {
        LaunchShape shape =
            shape_large(arguments, divide_up(arguments.tokens, kBlockTokens), large_);
        shape.grid[2] = product_splits(shape.grid[0] * shape.grid[1], arguments.slab_count,
                                       frame.session.card().multiprocessors());
        arguments.partial_sums = frame.scratch<float>(frame.plan.partial_sums_offset);
        arguments.counters = frame.counters;
        frame.session.launch(large_, shape, arguments);
    }

    uint32_t input_;
    bool normalizes_;
    Normalizer normalize_;
    std::optional<RowInput> row_;
    std::vector<PlannedProduct> products_;
    std::vector<PlannedProduct> routers_;
    std::array<Kernel, 2> single_; // both for blocks of one tile and of two
    std::array<Kernel, 2> octet_;
    Kernel two_octets_;
    Kernel four_octets_;
    Kernel large_;
    Kernel score_;
};

} // namespace

LaunchShape shape_small(LinearArguments &arguments, uint32_t rows, uint32_t batches,
                        const Card &card) {
    const uint32_t blocks = deal_rows(arguments, rows, rows);

    // With blocks to spare, smaller ones overlap each other's start and end.
    const uint32_t resident =
        (arguments.tokens > 16 ? 1 : 2) * kMostSmallWarps; // on a multiprocessor
    const uint32_t share = std::bit_floor(resident * card.multiprocessors() / (blocks * batches));
    const uint32_t warps =
        std::min(std::clamp(share, resident / 4, kMostSmallWarps), 2 * arguments.slab_count);
    return {{blocks, batches, 1},
            warps * kWarpSize,
            static_cast<uint32_t>(sizeof(float) * warps * arguments.tokens * rows)};
}

LaunchShape shape_large(LinearArguments &arguments, uint32_t batches, const Kernel &kernel) {
    const uint32_t blocks = deal_rows(arguments, kLargeRows, kLargeRows / 2);
    arguments.stage_count = stage_count(kernel, kLargeStageBytes);
    LaunchShape shape{
        {batches, blocks, 1}, kLargeWarps * kWarpSize, arguments.stage_count * kLargeStageBytes};
    if (arguments.routing.routes) {
        std::swap(shape.grid[0], shape.grid[1]);
    }
    return shape;
}

void add_launches(Assembly &assembly, const plugin::FusedLinear &fused) {
    assembly.launches.push_back(plugin::uses_experts(fused.projections.front().matmul)
                                    ? expert_products(assembly, fused)
                                    : LinearLaunch(assembly, fused));
}

} // namespace backplane::cuda
