// How a matmul is cut into tasks for tiles. A task is a run of strips for a block of tokens.
#pragma once

#include <algorithm>
#include <numeric>

#include "session.hpp"

namespace backplane::cpu {

// Expanding a strip to BF16 costs about what ten tokens do in vectors, and a tile is never cheaper
// than when it is full.
constexpr uint32_t kMinTileTokens = kTileTokens;

// Weights are expanded once for each block, and activations come from the L3 cache once for each
// run. At these sizes a task's sums, and its activations for two panels, take 768 KiB: they stay in
// an L2 cache of 2 MiB even where two threads share it.
constexpr uint32_t kTileBlockTokens = 256;
constexpr uint32_t kRunStrips = 8;
constexpr uint32_t kTileTaskSums = kRunStrips * kTileBlockTokens;

// The length of the fewest equal blocks of about `most` tokens, in whole passes.
inline uint32_t equal_block_tokens(uint32_t tokens, uint32_t max_tokens, uint32_t pass_tokens) {
    return round_up(divide_up(tokens, divide_up(tokens, max_tokens)), pass_tokens);
}

// Cores differ severalfold in their speed on tiles when they are shared, so where a worker would
// have too few tasks to even that out, blocks are half as long.
inline uint32_t tile_block_tokens(uint32_t tokens, uint32_t strips, uint32_t workers) {
    constexpr uint32_t kMinWorkerTasks = 4;
    const uint32_t tasks = divide_up(tokens, kTileBlockTokens) * divide_up(strips, kRunStrips);
    const uint32_t max_tokens = kTileBlockTokens / (tasks < kMinWorkerTasks * workers ? 2 : 1);
    return equal_block_tokens(tokens, max_tokens, 2 * kTileTokens);
}

// Equal runs of at most kRunStrips. They are long tasks, so with `blocks` of tokens there are as
// many for each worker.
inline uint32_t tile_run_count(uint32_t strips, uint32_t blocks, uint32_t workers) {
    return std::min(strips,
                    round_up(divide_up(strips, kRunStrips), workers / std::gcd(workers, blocks)));
}

struct StripRange {
    uint32_t first;
    uint32_t count;
};

inline StripRange nth_run(uint32_t index, uint32_t run_count, uint32_t strips) {
    const auto start = [&](uint64_t run) {
        return static_cast<uint32_t>(run * strips / run_count);
    };
    return {start(index), start(index + 1) - start(index)};
}

// The rounded input of a matmul, in the session's scratch for the phase.
class TileInput {
public:
    static size_t bytes(uint32_t columns, uint32_t tokens, bool for_floats) {
        return sizeof(TileGroup) * group_count(columns, tokens) * (for_floats ? 2 : 1);
    }

    TileInput(const Session &session, uint32_t columns, uint32_t tokens, bool for_floats)
        : session_(session), columns_(columns), stride_(stride_for(tokens)),
          first_remainder_(for_floats ? group_count(columns, tokens) : 0) {}

    void set(size_t token, const float *row) const {
        session_.kernels.tiles->round(row, columns_, groups(token), remainders(token), stride_);
    }

    TileActivations block(uint32_t first_token, uint32_t tokens) const {
        return {columns_, tokens, groups(first_token), remainders(first_token), stride_};
    }

private:
    // The 33 more hold what the last tile reads past the tokens, and move each group to other sets
    // of the caches.
    static size_t stride_for(uint32_t tokens) { return round_up<size_t>(tokens, 64) + 33; }

    static size_t group_count(uint32_t columns, uint32_t tokens) {
        return stride_for(tokens) * divide_up(columns, kGroupColumns);
    }

    TileGroup *groups(size_t token) const {
        return session_.phase_scratch.data<TileGroup>() + token;
    }

    TileGroup *remainders(size_t token) const {
        return first_remainder_ != 0 ? groups(first_remainder_ + token) : nullptr;
    }

    const Session &session_;
    uint32_t columns_;
    size_t stride_;
    size_t first_remainder_;
};

} // namespace backplane::cpu
