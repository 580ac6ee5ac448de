// A linear phase: its input in the form that the weights need, then all its products at once.
// They may be the products of experts.
#include "backplane/strips.hpp"
#include "dispatches.hpp"
#include "product_blocks.hpp"

namespace backplane::vulkan {
namespace {

constexpr uint32_t kMostHalvedRows = 8192;

struct Factor {
    const Weight *weight = nullptr;
    Weight::Pieces pieces; // for a streamed weight, only while its step is recorded
    bp_type type = BP_TYPE_F32;
    bool is_float = false;
    Address bias = 0;
};

struct Product {
    Factor main;
    Factor gate;
    uint32_t activation;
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
        const Blocks blocks(frame.rows(input_), experts_, path_);
        record_operands(frame, blocks);
        if (blocks.kind == BlockKind::kSorted) {
            record_sorting(frame, blocks);
        }
        frame.flight.barrier();

        uint64_t rows = 0;
        for (Product product : products_) {
            for (Factor *factor : {&product.main, &product.gate}) {
                if (factor->weight && !factor->pieces) {
                    factor->pieces = factor->weight->load_pieces();
                    frame.flight.keep(factor->pieces);
                }
            }
            for (size_t piece = 0; piece < product.main.pieces->size(); ++piece) {
                record_piece(frame, blocks, product, piece);
            }
            if (sums_afterwards(blocks)) {
                frame.flight.barrier();
                record_sum(frame, product);
            }
            rows += uint64_t{frame.width(product.output)} * (product.gate.pieces ? 2 : 1);
        }
        frame.flight.count_work(rows * frame.width(input_) * frame.rows(input_));
    }

private:
    // All products of a phase have the columns and the routing of the first.
    LinearRecorder(const Assembly &assembly, const plugin::FusedLinear &fused, const bp_node &first)
        : input_(fused.input), routing_(first.inputs[1]), experts_(assembly.graph, first),
          columns_(assembly.weights[first.weights[0]]->info().columns),
          preparer_(assembly, fused.norm, columns_), path_(assembly.hardware.path),
          threads_(assembly.wide_workgroup()) {
        const auto factor = [&](const bp_node &matmul) {
            Weight &matrix = *assembly.weights[matmul.weights[0]];
            (matrix.is_float() ? needs_floats_ : needs_bytes_) = true;
            return Factor{&matrix, Weight::is_streamed(matrix.info()) ? nullptr : matrix.pieces(),
                          matrix.info().type, matrix.is_float(),
                          assembly.vector(matmul.weights[1])};
        };
        for (const plugin::Projection &projection : fused.projections) {
            products_.push_back({.main = factor(projection.matmul),
                                 .gate = projection.gate ? factor(*projection.gate) : Factor{},
                                 .activation = projection.activation.value_or(BP_NONE),
                                 .residual = projection.residual,
                                 .output = projection.output});
        }
    }

    bool sums_afterwards(const Blocks &blocks) const {
        return experts_.are_summed && blocks.kind == BlockKind::kSorted;
    }

    static Address operand(const Frame &frame, const Blocks &blocks, bool for_floats) {
        return for_floats || blocks.are_tiles() ? frame.workspace()
                                                : frame.scratch + frame.plan.second_operand_offset;
    }

    void record_operands(const Frame &frame, const Blocks &blocks) const {
        if (blocks.are_tiles()) {
            preparer_.record(frame, input_, Form::kHalves, kTileColumns, frame.workspace());
            return;
        }
        if (needs_floats_) {
            preparer_.record(frame, input_, Form::kFloats, strips::kGroupColumns,
                             operand(frame, blocks, true));
        }
        if (needs_bytes_) {
            preparer_.record(frame, input_, Form::kBytes, strips::kGroupColumns,
                             operand(frame, blocks, false));
        }
    }

    void record_sorting(const Frame &frame, const Blocks &blocks) const {
        frame.flight.dispatch(
            {"sort_choices", {experts_.count, threads_}}, {1, 1, 1},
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
        const LinearArguments arguments{
            .strips = piece.strips.address(),
            .bias = from_first_row(product.main.bias),
            .operand = operand(frame, blocks, product.main.is_float),
            .gate_strips = gated ? (*product.gate.pieces)[index].strips.address() : 0,
            .gate_bias = from_first_row(product.gate.bias),
            .gate_operand = operand(frame, blocks, product.gate.is_float),
            .residual = is_final ? from_first_row(frame.value(product.residual)) : 0,
            .results = from_first_row(is_final ? frame.value(product.output)
                                               : frame.scratch + frame.plan.products_offset),
            .routing = blocks.kind == BlockKind::kSorted ? frame.scratch + frame.plan.blocks_offset
                                                         : frame.value(routing_),
            .rows = piece.rows,
            .result_stride = product.main.weight->info().rows,
            .tokens = frame.rows(input_),
            .group_count = divide_up(columns_, strips::kGroupColumns),
            .activation = product.activation,
            .choice_count = experts_.chosen,
            .choices_per_operand = experts_.are_summed ? 1 : experts_.chosen};
        const bp_type gate_type = gated ? product.gate.type : product.main.type;
        const auto kind = static_cast<uint32_t>(blocks.kind);

        if (blocks.are_tiles()) {
            frame.flight.dispatch(
                {"tiles", {product.main.type, gate_type, kind, blocks.size}},
                {blocks.count, divide_up(piece.rows, gated ? kTileSide / 2 : kTileSide), 1},
                arguments);
            return;
        }

        // A workgroup takes a strip, or only half where a large GPU would get too few of them.
        // Full blocks of tokens need so many registers that smaller workgroups fit better.
        const bool is_full = blocks.size == kMostColumnTokens;
        const uint64_t rows = uint64_t{blocks.count} * piece.rows * (gated ? 2 : 1);
        const uint32_t lanes = is_full || rows > kMostHalvedRows ? 8 : 4;
        frame.flight.dispatch({path_ == Path::kPortable ? "columns" : "columns_dot",
                               {product.main.type, gate_type, kind, blocks.size, lanes,
                                is_full ? kRowThreads : threads_}},
                              {blocks.count, divide_up(piece.rows, 4 * lanes), 1}, arguments);
    }

    void record_sum(const Frame &frame, const Product &product) const {
        const uint32_t width = frame.width(product.output);
        frame.flight.dispatch(
            {"sum_choices"}, {divide_up(width, kRowThreads), frame.rows(input_), 1},
            SumChoicesArguments{.routing = frame.value(routing_),
                                .products = frame.scratch + frame.plan.products_offset,
                                .residual = frame.value(product.residual),
                                .results = frame.value(product.output),
                                .count = experts_.chosen,
                                .width = width});
    }

    uint32_t input_;
    uint32_t routing_;
    Experts experts_;
    uint32_t columns_;
    Preparer preparer_;
    Path path_;
    uint32_t threads_;
    std::vector<Product> products_;
    bool needs_floats_ = false;
    bool needs_bytes_ = false;
};

} // namespace

Recorder make_recorder(const Assembly &assembly, const plugin::FusedLinear &fused) {
    return LinearRecorder(assembly, fused);
}

} // namespace backplane::vulkan
