// A norm, the rounding of its result, and every matmul with that. A task is one strip, or on tiles
// a run of them, for one block of tokens, from the bias to the activation and the residual.
#include <algorithm>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

// A block's activations should stay in the L2 cache while the strips pass, and its sums in the L1.
// Fewer than the least would unpack the weights too often.
constexpr uint32_t kMaxBlockTokens = 128;
constexpr uint32_t kMinBlockTokens = 64;
constexpr uint32_t kBlockActivations = 1 << 19;

// Up to here each worker prepares the input for itself, which costs less than meeting again.
constexpr uint32_t kMaxPrivateTokens = 4;

// From here, rounding float weights to 16-bit integers costs less than it saves.
constexpr uint32_t kMinShortTokens = 20;
static_assert(kMinShortTokens > kInvariantTokens && kMinShortTokens > kMaxPrivateTokens);

// Weights are rounded again for each block, so blocks are long where the workers have tasks enough.
constexpr uint32_t kShortBlockTokens = 256;
constexpr uint32_t kMinWorkerShortTasks = 4;

// The strips of a run take turns to finish this many tokens, so that the pages and lines of the
// output are visited once and in order.
constexpr uint32_t kFinishTokens = 8;

struct Factor {
    const Weight *matrix = nullptr;
    const float *bias = nullptr;
};

struct Matmul {
    Factor main;
    Factor gate;
    uint32_t activation;
    uint32_t residual;
    uint32_t output;
};

class LinearPhase : public Phase {
public:
    LinearPhase(Assembly &assembly, const plugin::FusedLinear &fused)
        : session_(assembly.session), input_(fused.input),
          columns_(bp_graph_value(&assembly.graph, fused.input)->width),
          can_shorten_(session_.kernels.shorts->round && columns_ >= kShortColumns) {
        if (fused.norm) {
            norm_ = assembly.norm(*fused.norm);
        }
        for (const plugin::Projection &projection : fused.projections) {
            matmuls_.push_back(
                {.main = add_factor(assembly, projection.matmul),
                 .gate = projection.gate ? add_factor(assembly, *projection.gate) : Factor{},
                 .activation = projection.activation.value_or(BP_NONE),
                 .residual = projection.residual,
                 .output = projection.output});
            strip_count_ += matmuls_.back().main.matrix->strip_count();
        }

        const uint32_t max_tokens = assembly.graph.max_tokens + assembly.graph.max_selected;
        Carver shared;
        carve_input(shared, max_tokens);
        session_.phase_scratch.reserve(shared.used());
        if (can_shorten_) {
            session_.phase_scratch.reserve(sizeof(ShortChunk) * max_tokens *
                                           divide_up(columns_, kShortColumns));
        }
        if (session_.kernels.tiles) {
            session_.phase_scratch.reserve(TileInput::bytes(columns_, max_tokens, keeps_floats_));
        }
        Carver own;
        carve_workspace(own);
        session_.reserve_worker_scratch(own.used());
    }

    void plan_reads(uint32_t worker, ReadAhead &reads) const override {
        const uint32_t workers = session_.pool.size();
        const uint32_t end = share_start(worker + 1, strip_count_, workers);
        for (uint32_t task = share_start(worker, strip_count_, workers); task < end; ++task) {
            uint32_t strip = task;
            const Matmul &matmul = find_matmul(strip);
            reads.add(matmul.main.matrix->resident_strip(strip));
            if (matmul.gate.matrix) {
                reads.add(matmul.gate.matrix->resident_strip(strip));
            }
        }
    }

    void run(const Frame &frame, Worker &worker) override {
        const Matrix &in = frame.values[input_];
        if (in.rows == 0) {
            return;
        }
        Carver own(session_.worker_scratch[worker.index()]);
        const Workspace workspace = carve_workspace(own);
        if (session_.kernels.tiles && in.rows >= kMinTileTokens) {
            run_on_tiles(frame, workspace, worker);
            return;
        }
        const Activations all = can_shorten_ && in.rows >= kMinShortTokens
                                    ? prepare_shorts(in, workspace, worker)
                                    : prepare_input(in, workspace, worker);

        // Equal blocks, in whole register tiles.
        const uint32_t block_tokens = equal_block_tokens(in.rows, max_block_tokens(all), 8);
        worker.share(divide_up(in.rows, block_tokens) * strip_count_, [&](uint32_t task) {
            const uint32_t first_token = task / strip_count_ * block_tokens;
            Activations block = all;
            block.tokens = std::min(block_tokens, in.rows - first_token);
            block.floats += size_t{first_token} * columns_;
            block.chunks += quantizes_ ? first_token : 0;
            block.shorts += all.shorts ? first_token : 0;
            run_strip(frame, task % strip_count_, first_token, block, workspace);
        });
    }

private:
    struct Input {
        float *normalized; // [token][column], only where float weights need it
        ActivationChunk *chunks;
    };

    struct Workspace {
        StripSums *sums;
        StripSums *gates;
        std::byte *strip;
        float *row;
        Input input;
    };

    uint32_t max_block_tokens(const Activations &all) const {
        if (!all.shorts) {
            return std::clamp(kBlockActivations / columns_, kMinBlockTokens, kMaxBlockTokens);
        }
        const uint32_t tasks = strip_count_ * divide_up(all.tokens, kShortBlockTokens);
        return tasks >= kMinWorkerShortTasks * session_.pool.size() ? kShortBlockTokens
                                                                    : kMaxBlockTokens;
    }

    Factor add_factor(Assembly &assembly, const bp_node &matmul) {
        Weight &matrix = *assembly.weights[matmul.weights[0]];
        matrix.load_strips();
        (formats::has_integers(matrix.info().type) ? quantizes_ : keeps_floats_) = true;
        can_shorten_ = can_shorten_ && format_of(matrix.info().type).bits >= 16;
        strip_scratch_bytes_ = std::max(strip_scratch_bytes_, matrix.scratch_bytes());
        return {&matrix, assembly.vector(matmul.weights[1])};
    }

    Input carve_input(Carver &carver, size_t tokens) const {
        const size_t chunk_count = quantizes_ ? divide_up(columns_, kChunkColumns) : 0;
        return {carver.take<float>(norm_ && keeps_floats_ ? tokens * columns_ : 0),
                carver.take<ActivationChunk>(tokens * chunk_count)};
    }

    Workspace carve_workspace(Carver &carver) const {
        const size_t sums = session_.kernels.tiles ? kTileTaskSums : kShortBlockTokens;
        return {carver.take<StripSums>(sums), carver.take<StripSums>(sums),
                carver.take<std::byte>(strip_scratch_bytes_), carver.take<float>(columns_),
                carve_input(carver, kMaxPrivateTokens)};
    }

    Activations prepare_input(const Matrix &in, const Workspace &workspace, Worker &worker) const {
        const bool alone = in.rows <= kMaxPrivateTokens;
        Carver shared(session_.phase_scratch);
        const Input input = alone ? workspace.input : carve_input(shared, in.rows);

        const auto prepare_token = [&](size_t token) {
            const float *row = in.row(token);
            if (norm_) {
                float *out = keeps_floats_ ? input.normalized + token * columns_ : workspace.row;
                session_.kernels.normalize(*norm_, row, out);
                row = out;
            }
            if (quantizes_) {
                session_.kernels.quantize(row, columns_, input.chunks + token, in.rows);
            }
        };
        if (alone) {
            for (uint32_t token = 0; token < in.rows; ++token) {
                prepare_token(token);
            }
        } else if (norm_ || quantizes_) {
            worker.share(in.rows, prepare_token);
        }
        return {.columns = columns_,
                .tokens = in.rows,
                .floats = norm_ && keeps_floats_ ? input.normalized : in.data,
                .chunks = input.chunks,
                .chunk_stride = in.rows};
    }

    Activations prepare_shorts(const Matrix &in, const Workspace &workspace, Worker &worker) const {
        auto *shorts = session_.phase_scratch.data<ShortChunk>();
        worker.share(in.rows, [&](uint32_t token) {
            session_.kernels.shorts->round(normalized(in.row(token), workspace), columns_,
                                           shorts + token, in.rows);
        });
        return {.columns = columns_,
                .tokens = in.rows,
                .floats = in.data,
                .chunk_stride = in.rows,
                .shorts = shorts};
    }

    // Returns the row itself if the phase has no norm.
    const float *normalized(const float *row, const Workspace &workspace) const {
        if (norm_) {
            session_.kernels.normalize(*norm_, row, workspace.row);
        }
        return norm_ ? workspace.row : row;
    }

    // Strips are numbered through all the matmuls. This leaves the number within the one found.
    const Matmul &find_matmul(uint32_t &strip) const {
        const Matmul *matmul = matmuls_.data();
        for (; strip >= matmul->main.matrix->strip_count(); ++matmul) {
            strip -= matmul->main.matrix->strip_count();
        }
        return *matmul;
    }

    static void start_sums(const Factor &factor, size_t strip, uint32_t tokens, StripSums *sums) {
        StripSums start{};
        if (factor.bias) {
            std::copy_n(factor.bias + strip * kStripRows, kStripRows, start.rows);
        }
        std::fill_n(sums, tokens, start);
    }

    // From the workspace's sums and gates, starting at `first_sum`.
    void finish(const Frame &frame, const Matmul &matmul, uint32_t strip, TokenRange tokens,
                const Workspace &workspace, size_t first_sum) const {
        const uint32_t first_row = strip * kStripRows;
        const auto corner = [&](uint32_t value) {
            return frame.values[value].row(tokens.first) + first_row;
        };
        const uint32_t width = frame.values[matmul.output].width;
        session_.kernels.finish_strip(
            {.sums = workspace.sums + first_sum,
             .gates = matmul.gate.matrix ? workspace.gates + first_sum : nullptr,
             .activation = matmul.activation,
             .residual = matmul.residual != BP_NONE ? corner(matmul.residual) : nullptr,
             .out = corner(matmul.output),
             .stride = width,
             .rows = std::min(kStripRows, width - first_row),
             .tokens = tokens.count});
    }

    void run_strip(const Frame &frame, uint32_t strip, uint32_t first_token,
                   const Activations &block, const Workspace &workspace) const {
        const Matmul &matmul = find_matmul(strip);
        const auto multiply = [&](const Factor &factor, StripSums *sums) {
            start_sums(factor, strip, block.tokens, sums);
            factor.matrix->multiply(strip, block, sums, workspace.strip);
        };
        multiply(matmul.main, workspace.sums);
        if (matmul.gate.matrix) {
            multiply(matmul.gate, workspace.gates);
        }
        finish(frame, matmul, strip, {first_token, block.tokens}, workspace, 0);
    }

    void run_on_tiles(const Frame &frame, const Workspace &workspace, Worker &worker) const {
        const Matrix &in = frame.values[input_];
        const TileInput input(session_, columns_, in.rows, keeps_floats_);
        worker.share(in.rows, [&](uint32_t token) {
            input.set(token, normalized(in.row(token), workspace));
        });

        // The blocks of a run follow each other, so that its weights come from memory once.
        const uint32_t block_tokens =
            tile_block_tokens(in.rows, strip_count_, session_.pool.size());
        const uint32_t blocks = divide_up(in.rows, block_tokens);
        const uint32_t runs = tile_run_count(strip_count_, blocks, session_.pool.size());
        worker.share(runs * blocks, [&](uint32_t task) {
            const uint32_t first_token = task % blocks * block_tokens;
            const TileActivations block =
                input.block(first_token, std::min(block_tokens, in.rows - first_token));
            for (StripRange left = nth_run(task / blocks, runs, strip_count_); left.count != 0;) {
                StripRange run = left;
                const Matmul &matmul = find_matmul(run.first);
                run.count = std::min(run.count, matmul.main.matrix->strip_count() - run.first);
                run_strips(frame, matmul, run, first_token, block, workspace);
                left = {left.first + run.count, left.count - run.count};
            }
        });
    }

    void run_strips(const Frame &frame, const Matmul &matmul, StripRange run, uint32_t first_token,
                    const TileActivations &block, const Workspace &workspace) const {
        const size_t stride = whole_tiles(block.tokens);
        const auto multiply = [&](const Factor &factor, StripSums *sums) {
            for (uint32_t i = 0; i < run.count; ++i) {
                start_sums(factor, run.first + i, block.tokens, sums + i * stride);
            }
            factor.matrix->multiply(run, block, sums, workspace.strip);
        };
        multiply(matmul.main, workspace.sums);
        if (matmul.gate.matrix) {
            multiply(matmul.gate, workspace.gates);
        }
        for (uint32_t token = 0; token < block.tokens; token += kFinishTokens) {
            const TokenRange tokens{first_token + token,
                                    std::min(kFinishTokens, block.tokens - token)};
            for (uint32_t i = 0; i < run.count; ++i) {
                finish(frame, matmul, run.first + i, tokens, workspace, i * stride + token);
            }
        }
    }

    Session &session_;
    uint32_t input_;
    uint32_t columns_;
    bool can_shorten_;
    std::optional<Norm> norm_;
    std::vector<Matmul> matmuls_;
    uint32_t strip_count_ = 0;
    size_t strip_scratch_bytes_ = 0;
    bool quantizes_ = false;
    bool keeps_floats_ = false;
};

} // namespace

void add_phase(Assembly &assembly, const plugin::FusedLinear &fused) {
    assembly.phases.push_back(std::make_unique<LinearPhase>(assembly, fused));
}

} // namespace backplane::cpu
