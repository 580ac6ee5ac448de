// A linear phase: its input in the form that the weights need, then all its products at once.
#include <bit>

#include "backplane/strips.hpp"
#include "dispatches.hpp"

namespace backplane::vulkan {
namespace {

// Tokens that share one unpacking in columns.comp, and the count beyond which tiles.comp is faster
// though mostly empty.
constexpr uint32_t kMostColumnTokens = 8;
constexpr uint32_t kLeastTileTokens = 33;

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
        : input_(fused.input), preparer_(assembly, fused.norm), path_(assembly.hardware.path),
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

    void operator()(const Frame &frame) const {
        if (frame.rows(input_) == 0) {
            return;
        }
        if (is_tiled(frame)) {
            preparer_.record(frame, input_, Form::kHalves, kTileColumns, frame.workspace());
        } else {
            if (needs_floats_) {
                preparer_.record(frame, input_, Form::kFloats, strips::kGroupColumns,
                                 operand(frame, true));
            }
            if (needs_bytes_) {
                preparer_.record(frame, input_, Form::kBytes, strips::kGroupColumns,
                                 operand(frame, false));
            }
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
                record_piece(frame, product, piece);
            }
            rows += uint64_t{frame.width(product.output)} * (product.gate.pieces ? 2 : 1);
        }
        frame.flight.count_work(rows * frame.width(input_) * frame.rows(input_));
    }

private:
    bool is_tiled(const Frame &frame) const {
        return path_ == Path::kMatrix && frame.rows(input_) >= kLeastTileTokens;
    }

    Address operand(const Frame &frame, bool for_floats) const {
        return for_floats || is_tiled(frame) ? frame.workspace()
                                             : frame.scratch + frame.plan.second_operand_offset;
    }

    void record_piece(const Frame &frame, const Product &product, size_t index) const {
        const Weight::Piece &piece = (*product.main.pieces)[index];
        const auto from_first_row = [&](Address floats) {
            return floats != 0 ? floats + sizeof(float) * piece.first_row : 0;
        };
        const bool gated = product.gate.pieces != nullptr;
        const uint32_t tokens = frame.rows(input_);
        const LinearArguments arguments{
            .strips = piece.strips.address(),
            .bias = from_first_row(product.main.bias),
            .operand = operand(frame, product.main.is_float),
            .gate_strips = gated ? (*product.gate.pieces)[index].strips.address() : 0,
            .gate_bias = from_first_row(product.gate.bias),
            .gate_operand = operand(frame, product.gate.is_float),
            .residual = from_first_row(frame.value(product.residual)),
            .results = from_first_row(frame.value(product.output)),
            .rows = piece.rows,
            .result_stride = frame.width(product.output),
            .tokens = tokens,
            .group_count = divide_up(frame.width(input_), strips::kGroupColumns),
            .activation = product.activation};
        const bp_type gate_type = gated ? product.gate.type : product.main.type;

        if (is_tiled(frame)) {
            frame.flight.dispatch({"tiles", {product.main.type, gate_type}},
                                  {divide_up(tokens, kTileSide),
                                   divide_up(piece.rows, gated ? kTileSide / 2 : kTileSide), 1},
                                  arguments);
            return;
        }

        // A workgroup takes a strip, or only half where a large GPU would get too few of them.
        // Full blocks of tokens need so many registers that smaller workgroups fit better.
        const uint32_t token_block = std::min(kMostColumnTokens, std::bit_ceil(tokens));
        const bool is_full = token_block == kMostColumnTokens;
        const uint32_t lanes = is_full || piece.rows * (gated ? 2 : 1) > kMostHalvedRows ? 8 : 4;
        frame.flight.dispatch(
            {path_ == Path::kPortable ? "columns" : "columns_dot",
             {product.main.type, gate_type, token_block, lanes, is_full ? kRowThreads : threads_}},
            {divide_up(tokens, token_block), divide_up(piece.rows, 4 * lanes), 1}, arguments);
    }

    uint32_t input_;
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
