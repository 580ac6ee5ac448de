// A linear phase: its input in the form that the weights need, then all its products at once.
// They may be the products of experts.
#include <array>
#include <bit>

#include "backplane/strips.hpp"
#include "dispatches.hpp"
#include "product_blocks.hpp"

namespace backplane::vulkan {
namespace {

struct Factor {
    const Weight *weight = nullptr;
    Weight::Pieces pieces;
    bp_type type = BP_TYPE_F32;
    bool is_float = false;
    Address bias = 0;
    Address codebooks = 0;
};

struct Product {
    Factor main;
    Factor gate;
    uint32_t activation;
    plugin::Clamp clamp;
    uint32_t residual;
    uint32_t output;
};

class LinearRecorder {
public:
    LinearRecorder(const Assembly &assembly, const plugin::FusedLinear &fused)
        : LinearRecorder(assembly, fused, fused.projections.front().matmul) {}

    void operator()(const Frame &frame) const {
        if (frame.rows(input_) == 0) {
            return;
        }
        const Blocks blocks(frame.rows(input_), experts_, hardware_.path);
        const bool has_prepared = record_operands(frame, blocks);
        if (blocks.kind == BlockKind::kSorted) {
            record_sorting(frame, blocks);
        }
        if (has_prepared || blocks.kind == BlockKind::kSorted) {
            frame.flight.barrier();
        }

        uint64_t rows = 0;
        for (const Product &product : products_) {
            for (size_t piece = 0; piece < product.main.pieces->size(); ++piece) {
                record_piece(frame, blocks, product, piece);
            }
            if (sums_afterwards(blocks)) {
                frame.flight.barrier();
                record_sum(frame, blocks, product);
            }
            rows += uint64_t{frame.width(product.output)} * (product.gate.pieces ? 2 : 1);
        }
        const uint32_t columns = experts_.are_heads ? columns_ : frame.width(input_);
        frame.flight.count_work(rows * columns * frame.rows(input_));
    }

private:
    // All products of a phase have the columns and the routing of the first.
    LinearRecorder(const Assembly &assembly, const plugin::FusedLinear &fused, const bp_node &first)
        : input_(fused.input), routing_(first.inputs[1]), experts_(assembly.graph, first),
          columns_(assembly.weights[first.weights[0]]->info().columns),
          preparer_(assembly, fused.norm, columns_), hardware_(assembly.hardware),
          received_(assembly.received), given_(assembly.given), next_gain_(assembly.next_gain()),
          epsilon_(fused.norm ? fused.norm->parameters.norm.epsilon : 0),
          floats_are_ready_(!fused.norm && columns_ % strips::kGroupColumns == 0) {
        const auto factor = [&](const bp_node &matmul) {
            Weight &matrix = *assembly.weights[matmul.weights[0]];
            (matrix.is_float() ? needs_floats_ : needs_bytes_) = true;
            return Factor{&matrix,
                          matrix.pieces(),
                          matrix.info().type,
                          matrix.is_float(),
                          assembly.vector(matmul.weights[1]),
                          matrix.codebooks()};
        };
        for (const plugin::Projection &projection : fused.projections) {
            products_.push_back({.main = factor(projection.matmul),
                                 .gate = projection.gate ? factor(*projection.gate) : Factor{},
                                 .activation = projection.clamp
                                                   ? kClamped
                                                   : projection.activation.value_or(BP_NONE),
                                 .clamp = projection.clamp.value_or(plugin::Clamp{}),
                                 .residual = projection.residual,
                                 .output = projection.output});
            rows_ += products_.back().main.weight->info().rows;
        }
    }

    ProductSize size_of(const Blocks &blocks, const Product &product) const {
        const uint32_t runs = blocks.kind == BlockKind::kSum ? experts_.chosen : 1;
        return {.type = product.main.type,
                .is_gated = product.gate.weight != nullptr,
                .rows = rows_,
                .groups = runs * divide_up(columns_, strips::kGroupColumns),
                .gate_type = product.gate.type};
    }

    // A sum cannot be activated in parts, and there is room for those of one product.
    uint32_t splits(const Blocks &blocks) const {
        const Product &first = products_.front();
        return products_.size() == 1 && first.activation == BP_NONE
                   ? blocks.splits(size_of(blocks, first))
                   : 1;
    }

    bool sums_afterwards(const Blocks &blocks) const {
        return (experts_.are_summed && blocks.kind == BlockKind::kSorted) || splits(blocks) > 1;
    }

    Address operand(const Frame &frame, const Blocks &blocks, bool for_floats) const {
        if (const Address received = frame.operand(received_)) {
            return received;
        }
        if (blocks.are_tiles()) {
            return frame.workspace();
        }
        if (for_floats) {
            return floats_are_ready_ ? frame.value(input_) : frame.workspace();
        }
        return frame.scratch + frame.plan.second_operand_offset;
    }

    // False where none was needed.
    bool record_operands(const Frame &frame, const Blocks &blocks) const {
        if (frame.operand(received_) != 0) {
            return false;
        }
        if (blocks.are_tiles()) {
            preparer_.record_operand(frame, input_, Form::kHalves, frame.workspace());
            return true;
        }
        const bool prepares_floats = needs_floats_ && !floats_are_ready_;
        if (prepares_floats) {
            preparer_.record_operand(frame, input_, Form::kFloats, operand(frame, blocks, true));
        }
        if (needs_bytes_) {
            preparer_.record_operand(frame, input_, Form::kBytes, operand(frame, blocks, false));
        }
        return prepares_floats || needs_bytes_;
    }

    void record_sorting(const Frame &frame, const Blocks &blocks) const {
        frame.flight.dispatch(
            {"sort_choices", {experts_.count, hardware_.wide_workgroup()}}, {1, 1, 1},
            SortChoicesArguments{.routing = frame.value(routing_),
                                 .blocks = frame.scratch + frame.plan.blocks_offset,
                                 .tokens = frame.rows(input_),
                                 .count = experts_.chosen,
                                 .block_size = blocks.size,
                                 .block_count = blocks.count});
    }

    void record_piece(const Frame &frame, const Blocks &blocks, const Product &product,
                      size_t index) const {
        const Weight::Piece &piece = (*product.main.pieces)[index];
        const auto from_first_row = [&](Address floats) {
            return floats != 0 ? floats + sizeof(float) * piece.first_row : 0;
        };
        const bool gated = product.gate.pieces != nullptr;
        const bool is_final = !sums_afterwards(blocks);
        const Address next_operand = frame.operand(given_);
        const bool normalizes = frame.operand(received_) != 0 && received_->gain != BP_NONE;
        const std::array scales = {piece.scale, gated ? (*product.gate.pieces)[index].scale : 1};
        const LinearArguments arguments{
            .strips = piece.strips,
            .bias = from_first_row(product.main.bias),
            .operand = operand(frame, blocks, product.main.is_float),
            .gate_strips = gated ? (*product.gate.pieces)[index].strips : 0,
            .gate_bias = from_first_row(product.gate.bias),
            .gate_operand = blocks.are_tiles() ? frame.scratch + frame.plan.second_operand_offset
                                               : operand(frame, blocks, product.gate.is_float),
            .residual = is_final ? from_first_row(frame.value(product.residual)) : 0,
            .results = from_first_row(is_final ? frame.value(product.output)
                                               : frame.scratch + frame.plan.products_offset),
            .routing = blocks.kind == BlockKind::kSorted ? frame.scratch + frame.plan.blocks_offset
                                                         : frame.value(routing_),
            .next_operand =
                blocks.are_tiles()
                    ? std::bit_cast<Address>(scales)
                    : next_operand + piece.first_row / strips::kGroupColumns * kByteGroupBytes,
            .next_gain = from_first_row(next_gain_),
            .rows = piece.rows,
            .result_stride = product.main.weight->info().rows,
            .tokens = frame.rows(input_),
            .group_count = divide_up(columns_, strips::kGroupColumns),
            .choices_per_operand = experts_.are_summed || experts_.are_heads ? 1 : experts_.chosen,
            .epsilon = epsilon_,
            .clamp_limit = product.clamp.limit,
            .clamp_slope = product.clamp.slope,
            .codebooks = std::max(product.main.codebooks, product.gate.codebooks)};
        const bp_type gate_type = gated ? product.gate.type : product.main.type;
        ShaderVariant shader{"tiles",
                             {product.main.type, gate_type, static_cast<uint32_t>(blocks.kind),
                              blocks.size, gated, product.activation,
                              std::max(experts_.chosen, 1U)},
                             gate_type == product.main.type ? gate_type : BP_NONE};
        uint32_t rows = gated ? kTileSide / 2 : kTileSide;
        if (!blocks.are_tiles()) {
            const bool hands_over = next_operand != 0;
            const bool has_biases = product.main.bias != 0 || product.gate.bias != 0;
            const ColumnShape shape =
                blocks.shape_columns(size_of(blocks, product), hands_over, hardware_);
            rows = shape.rows;
            shader.name = hardware_.path == Path::kPortable ? "columns" : "columns_dot";
            shader.constants.insert(shader.constants.end(),
                                    {rows / 4, shape.threads, normalizes, hands_over, has_biases});
        }
        frame.flight.dispatch(shader, {blocks.count, divide_up(piece.rows, rows), splits(blocks)},
                              arguments);
    }

    void record_sum(const Frame &frame, const Blocks &blocks, const Product &product) const {
        const uint32_t width = frame.width(product.output);
        frame.flight.dispatch(
            {"sum_choices"}, {divide_up(width, kRowThreads), frame.rows(input_), 1},
            SumChoicesArguments{.routing = frame.value(routing_),
                                .products = frame.scratch + frame.plan.products_offset,
                                .residual = frame.value(product.residual),
                                .results = frame.value(product.output),
                                .count = experts_.are_summed ? experts_.chosen : splits(blocks),
                                .width = width});
    }

    uint32_t input_;
    uint32_t routing_;
    Experts experts_;
    uint32_t columns_;
    Preparer preparer_;
    const Hardware &hardware_;
    uint32_t rows_ = 0; // of all products
    std::optional<Handover> received_;
    std::optional<Handover> given_;
    Address next_gain_;
    float epsilon_;
    bool floats_are_ready_; // the input itself is the operand of float weights
    std::vector<Product> products_;
    bool needs_floats_ = false;
    bool needs_bytes_ = false;
};

} // namespace

Recorder make_recorder(const Assembly &assembly, const plugin::FusedLinear &fused) {
    return LinearRecorder(assembly, fused);
}

} // namespace backplane::vulkan
