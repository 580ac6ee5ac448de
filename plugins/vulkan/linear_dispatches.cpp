// A linear phase: its input in the form that the weights need, then all its products at once.
// They may be the products of experts.
#include <array>
#include <bit>

#include "backplane/strips.hpp"
#include "dispatches.hpp"
#include "product_blocks.hpp"
#include "reduction.hpp"

namespace backplane::vulkan {
namespace {

struct Factor {
    const Weight *weight = nullptr;
    Weight::Pieces pieces;
    bp_type type = BP_TYPE_F32;
    bool is_float = false;
    Address bias = 0;
    Address codebooks = 0;
    Weight::Expansion expansion{}; // of its update
};

struct Product {
    Factor main;
    Factor gate;
    uint32_t activation;
    plugin::Clamp clamp;
    uint32_t residual;
    uint32_t output;
    uint32_t first_row; // among those of all products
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
        if (reduction_) {
            reduction_->record(frame);
        }
        if (has_prepared || reduction_ || blocks.kind == BlockKind::kSorted) {
            frame.flight.barrier();
        }

        uint64_t rows = 0;
        for (const Product &product : products_) {
            for (size_t piece = 0; piece < product.main.pieces->size(); ++piece) {
                record_piece(frame, blocks, product, piece);
            }
            rows += uint64_t{frame.width(product.output)} * (product.gate.pieces ? 2 : 1);
        }
        if (sums_afterwards(blocks)) {
            frame.flight.barrier();
            for (const Product &product : products_) {
                record_sum(frame, blocks, product);
            }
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
            const plugin::Update *update = assembly.updated.of(matmul);
            return Factor{&matrix,
                          matrix.pieces(),
                          matrix.info().type,
                          matrix.is_float(),
                          assembly.vector(matmul.weights[1]),
                          matrix.codebooks(),
                          update ? assembly.weights[update->expansion]->expansion()
                                 : Weight::Expansion{}};
        };
        if (const plugin::Update *update = assembly.updated.any_of(fused)) {
            reduction_.emplace(assembly, fused, *update);
        }
        for (const plugin::Projection &projection : fused.projections) {
            products_.push_back({.main = factor(projection.matmul),
                                 .gate = projection.gate ? factor(*projection.gate) : Factor{},
                                 .activation = projection.clamp
                                                   ? kClamped
                                                   : projection.activation.value_or(BP_NONE),
                                 .clamp = projection.clamp.value_or(plugin::Clamp{}),
                                 .residual = projection.residual,
                                 .output = projection.output,
                                 .first_row = rows_});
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

    // A sum cannot be activated in parts.
    uint32_t splits(const Blocks &blocks) const {
        const auto is_plain = [](const Product &product) { return product.activation == BP_NONE; };
        return std::ranges::all_of(products_, is_plain)
                   ? blocks.splits(size_of(blocks, products_.front()))
                   : 1;
    }

    // Returns where the terms of a product's results wait to be summed.
    Address terms_of(const Frame &frame, const Blocks &blocks, const Product &product) const {
        return frame.scratch + frame.plan.products_offset +
               sizeof(float) * product.first_row * frame.rows(input_) * splits(blocks);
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
            preparer_.record_operand(frame, input_, Form::kHalves, frame.workspace(),
                                     blocks.are_narrow() ? blocks.size : 0);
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
        const uint32_t rank = reduction_ ? reduction_->rank() : 0;
        const auto expansion_of = [&](const Factor &factor) {
            return factor.expansion.rows + sizeof(bp_f16) * piece.first_row * rank;
        };
        const bool gated = product.gate.pieces != nullptr;
        const bool is_final = !sums_afterwards(blocks);
        const Address next_operand = frame.operand(given_);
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
                                               : terms_of(frame, blocks, product)),
            .routing = blocks.kind == BlockKind::kSorted ? frame.scratch + frame.plan.blocks_offset
                       : reduction_                      ? frame.reduced()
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
            .expansion = expansion_of(product.main),
            .gate_expansion = expansion_of(product.gate),
            .codebooks = std::max(product.main.codebooks, product.gate.codebooks)};
        const auto [shader, rows] = shader_for(frame, blocks, product);
        frame.flight.dispatch(shader, {blocks.count, divide_up(piece.rows, rows), splits(blocks)},
                              arguments);
    }

    // Returns the shader, and the rows of one of its workgroups.
    std::pair<ShaderVariant, uint32_t> shader_for(const Frame &frame, const Blocks &blocks,
                                                  const Product &product) const {
        const Factor &main = product.main;
        const Factor &gate = product.gate;
        const bool gated = gate.pieces != nullptr;
        const bp_type gate_type = gated ? gate.type : main.type;
        const uint32_t choices = std::max(experts_.chosen, 1U);
        const bool normalizes = frame.operand(received_) != 0 && received_->gain != BP_NONE;
        ShaderVariant shader{
            "tiles",
            {main.type, gate_type, static_cast<uint32_t>(blocks.kind), blocks.size, gated,
             product.activation, choices, experts_.are_summed || experts_.are_heads ? 1 : choices,
             std::bit_cast<uint32_t>(product.clamp.limit),
             std::bit_cast<uint32_t>(product.clamp.slope),
             normalizes ? std::bit_cast<uint32_t>(epsilon_) : 0,
             reduction_ ? reduction_->rank() : 0, main.expansion.first_eight, main.expansion.eights,
             gate.expansion.first_eight, gate.expansion.eights},
            gate_type == main.type ? gate_type : BP_NONE};
        if (blocks.are_narrow()) {
            const ColumnShape shape = blocks.shape_narrow(size_of(blocks, product), hardware_);
            shader.name = "narrow_tiles";
            shader.constants.push_back(shape.threads);
            return {shader, shape.rows};
        }
        if (blocks.are_tiles()) {
            return {shader, gated ? kTileSide / 2 : kTileSide};
        }
        const bool hands_over = frame.operand(given_) != 0;
        const ColumnShape shape =
            blocks.shape_columns(size_of(blocks, product), hands_over, hardware_);
        shader.name = hardware_.path == Path::kPortable ? "columns" : "columns_dot";
        shader.constants.insert(shader.constants.end(),
                                {shape.threads, shape.rows / 4, normalizes, hands_over,
                                 main.bias != 0 || gate.bias != 0});
        return {shader, shape.rows};
    }

    void record_sum(const Frame &frame, const Blocks &blocks, const Product &product) const {
        const uint32_t width = frame.width(product.output);
        frame.flight.dispatch(
            {"sum_choices"}, {divide_up(width, kRowThreads), frame.rows(input_), 1},
            SumChoicesArguments{.routing = frame.value(routing_),
                                .products = terms_of(frame, blocks, product),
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
    std::optional<Reduction> reduction_;
    bool needs_floats_ = false;
    bool needs_bytes_ = false;
};

} // namespace

Recorder make_recorder(const Assembly &assembly, const plugin::FusedLinear &fused) {
    return LinearRecorder(assembly, fused);
}

} // namespace backplane::vulkan
