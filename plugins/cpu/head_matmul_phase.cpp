// A matmul for each head. A task is a few strips of one head's matrix, for a block of tokens.
#include <algorithm>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

class HeadMatmulPhase : public Phase {
public:
    HeadMatmulPhase(Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), matrices_(*assembly.weights[node.weights[0]]),
          info_(matrices_.info()), runs_(divide_up(matrices_.strip_count(), kTaskStrips)) {
        matrices_.load_strips();
        Carver own;
        carve_workspace(own);
        session_.reserve_worker_scratch(own.used());
    }

    void run(const Frame &frame, Worker &worker) override {
        const uint32_t tokens = frame.values[node_.output].rows;
        if (tokens == 0) {
            return;
        }
        Carver own(session_.worker_scratch[worker.index()]);
        const Workspace workspace = carve_workspace(own);
        const uint32_t block_tokens = equal_block_tokens(tokens, kTaskTokens, 6);
        const uint32_t blocks = divide_up(tokens, block_tokens);
        worker.share(info_.depth * blocks * runs_, [&](uint32_t task) {
            const uint32_t first = task / runs_ % blocks * block_tokens;
            multiply(frame, task / runs_ / blocks,
                     nth_run(task % runs_, runs_, matrices_.strip_count()),
                     {first, std::min(block_tokens, tokens - first)}, workspace);
        });
    }

private:
    static constexpr uint32_t kTaskStrips = 4;
    static constexpr uint32_t kTaskTokens = 96;

    struct Workspace {
        float *input;
        StripSums *sums;
        std::byte *strip;
    };

    Workspace carve_workspace(Carver &carver) const {
        return {carver.take<float>(size_t{kTaskTokens} * info_.columns),
                carver.take<StripSums>(kTaskTokens),
                carver.take<std::byte>(matrices_.scratch_bytes())};
    }

    void multiply(const Frame &frame, uint32_t head, StripRange run, TokenRange tokens,
                  const Workspace &workspace) const {
        const size_t columns = info_.columns;
        for (uint32_t i = 0; i < tokens.count; ++i) {
            std::copy_n(frame.values[node_.inputs[0]].row(tokens.first + i) + head * columns,
                        columns, workspace.input + i * columns);
        }
        const Matrix &out = frame.values[node_.output];
        for (uint32_t strip = run.first; strip < run.first + run.count; ++strip) {
            const uint32_t first_row = strip * kStripRows;
            std::fill_n(workspace.sums, tokens.count, StripSums{});
            matrices_.multiply(head * matrices_.strip_count() + strip,
                               {info_.columns, tokens.count, workspace.input}, workspace.sums,
                               workspace.strip);
            session_.kernels.finish_strip(
                {.sums = workspace.sums,
                 .activation = BP_NONE,
                 .out = out.row(tokens.first) + size_t{head} * info_.rows + first_row,
                 .stride = out.width,
                 .rows = std::min(kStripRows, info_.rows - first_row),
                 .tokens = tokens.count});
        }
    }

    Session &session_;
    bp_node node_;
    Weight &matrices_;
    bp_weight_info info_;
    uint32_t runs_; // of each head
};

} // namespace

std::unique_ptr<Phase> make_head_matmul_phase(Assembly &assembly, const bp_node &node) {
    return std::make_unique<HeadMatmulPhase>(assembly, node);
}

} // namespace backplane::cpu
