// The indexer of sparse attention: it scores the blocks of a token's context, and chooses the best.
#include "latent.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

BP_DEVICE uint32_t complete_blocks(const StepArrays &step, uint32_t token, uint32_t block_size) {
    return (step.positions[token] + 1) / block_size;
}

// The sum over the threads before this one.
BP_DEVICE uint32_t sum_before(uint32_t count) {
    __shared__ uint32_t by_warp[kWarpSize];
    const uint32_t in_warp = running_sum(count);
    __syncthreads();
    if (lane_index() == kWarpSize - 1) {
        by_warp[threadIdx.x / kWarpSize] = in_warp;
    }
    __syncthreads();
    const uint32_t earlier = lane_index() < threadIdx.x / kWarpSize ? by_warp[lane_index()] : 0;
    return __shfl_sync(kAllLanes, running_sum(earlier), kWarpSize - 1) + in_warp - count;
}

// The chosen keys are those above `key`, and the first `ties` that equal it.
struct Cut {
    uint32_t key;
    uint32_t ties;
};

// Finds the cut a byte at a time, from the highest.
BP_DEVICE Cut find_cut(const uint32_t *keys, uint32_t size, uint32_t wanted) {
    constexpr uint32_t kBins = 256;
    __shared__ uint32_t bins[kBins];
    __shared__ Cut found;
    Cut cut{0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < kBins) {
            bins[threadIdx.x] = 0;
        }
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) {
            if (const uint32_t bin = (keys[i] ^ cut.key) >> shift; bin < kBins) {
                atomicAdd(bins + bin, 1);
            }
        }
        __syncthreads();
        const uint32_t bin = kBins - 1 - threadIdx.x;
        const uint32_t own = threadIdx.x < kBins ? bins[bin] : 0;
        const uint32_t above = sum_before(own);
        if (above < cut.ties && cut.ties <= above + own) {
            found = {cut.key | bin << shift, cut.ties - above};
        }
        __syncthreads();
        cut = found;
    }
    return cut;
}

// A warp brings a token's queries into shared memory as f16. Only the order of its scores counts,
// so they may be scaled to fit.
BP_DEVICE void stage_queries(const float *queries, uint32_t width, uint16_t *staged) {
    float highest = 0;
#pragma unroll 8
    for (uint32_t i = lane_index(); i < width; i += kWarpSize) {
        highest = fmaxf(highest, fabsf(queries[i]));
    }
    const float inverse = inverse_of_power(scale_for(warp_highest(highest)));
#pragma unroll 8
    for (uint32_t i = lane_index(); i < width; i += kWarpSize) {
        staged[i] = to_half(queries[i] * inverse);
    }
}

// Adds the scores of two keys of each quad, for the token whose queries each quad names, as the
// tensor cores lay out their sums.
BP_DEVICE void score_keys(const IndexerArguments &args, const uint16_t *upper,
                          const uint16_t *lower, const uint16_t *queries, float (&scores)[4]) {
    constexpr int kHeads = 4; // that share a pass over the keys
    const uint32_t size = args.cache.width;
    for (uint32_t first_head = 0; first_head < args.head_count; first_head += kHeads) {
        float dots[kHeads][4] = {};
#pragma unroll 4
        for (uint32_t first = 0; first < size; first += 32) {
            const auto eight = [&](const uint16_t *row) {
                const uint32_t column = first + 8 * quad_lane();
                return column < size ? *reinterpret_cast<const uint4 *>(row + column) : uint4{};
            };
            const uint4 keys[] = {eight(upper), eight(lower)};
            BP_UNROLL
            for (int i = 0; i < kHeads; ++i) {
                const uint32_t head = min(first_head + i, args.head_count - 1);
                multiply_rows(dots[i], keys[0], keys[1], eight(queries + head * size));
            }
        }
        BP_UNROLL
        for (int i = 0; i < 4 * kHeads; ++i) {
            const float dot = dots[i / 4][i % 4];
            scores[i % 4] += first_head + i / 4 < args.head_count && dot > 0 ? dot : 0;
        }
    }
}

} // namespace

// Grid: `block_tokens` tokens; shares of the blocks. Tokens of one sequence share their reads of
// the keys. Shared memory: their queries.
BP_KERNEL(score_blocks, IndexerArguments, kRowThreads, 2) {
    constexpr uint32_t kTurn = kRowThreads / kWarpSize * kScoredBlocks;
    begin_kernel();
    const uint32_t warp = warp_index();
    const uint32_t first = args.first_token + blockIdx.x * args.block_tokens;
    const uint32_t last = min(first + args.block_tokens, args.first_token + args.token_count) - 1;
    const uint32_t width = args.head_count * args.cache.width;
    const auto staged = [&](uint32_t member) {
        return reinterpret_cast<uint16_t *>(shared_memory) + member * indexer_pitch(width);
    };
    if (first + warp <= last) {
        stage_queries(args.queries + size_t{first + warp} * width, width, staged(warp));
    }
    __syncthreads();

    for (uint32_t begin = first, end = 0; begin <= last; begin = end) {
        end = min(last + 1, args.step.sequence_starts[args.step.sequences[begin] + 1]);
        const uint32_t complete = complete_blocks(args.step, end - 1, args.block_size);
        const LatentRows rows(args.step, args.cache, begin);
        for (uint32_t tile = blockIdx.y * kTurn + warp * kScoredBlocks;
             complete > args.count && tile < complete; tile += gridDim.y * kTurn) {
            const auto key = [&](uint32_t below) {
                return rows.at(min(tile + quad_index() + below + 1, complete) * args.block_size -
                               1);
            };
            float scores[4] = {};
            score_keys(args, key(0), key(8), staged(min(quad_index(), last - first)), scores);
            BP_UNROLL
            for (int i = 0; i < 4; ++i) {
                const uint32_t token = first + 2 * quad_lane() + i % 2;
                const uint32_t block = tile + quad_index() + i / 2 * 8;
                if (token >= begin && token < end && block < complete) {
                    args.scores[size_t{token - args.first_token} * args.score_stride + block] =
                        scores[i];
                }
            }
        }
    }
}

// Grid: tokens. No score is negative, so they order as their bits do.
BP_KERNEL(choose_blocks, IndexerArguments, kIndexerThreads, 1) {
    begin_kernel();
    const uint32_t token = args.first_token + blockIdx.x;
    const uint32_t complete = complete_blocks(args.step, token, args.block_size);
    float *out = args.out + size_t{token} * args.count;
    if (complete <= args.count) {
        for (uint32_t i = threadIdx.x; i < args.count; i += kIndexerThreads) {
            out[i] = i < complete ? static_cast<float>(i) : -1;
        }
        return;
    }
    const auto *keys =
        reinterpret_cast<const uint32_t *>(args.scores) + size_t{blockIdx.x} * args.score_stride;
    const Cut cut = find_cut(keys, complete, args.count);

    // Each thread lists the chosen ones of a run of blocks.
    const uint32_t share = divide_up(complete, kIndexerThreads);
    const uint32_t begin = threadIdx.x * share;
    const uint32_t end = min(begin + share, complete);
    uint32_t above = 0;
    uint32_t ties = 0;
    for (uint32_t block = begin; block < end; ++block) {
        above += keys[block] > cut.key;
        ties += keys[block] == cut.key;
    }
    ties = sum_before(ties);
    out += sum_before(above) + min(ties, cut.ties);
    for (uint32_t block = begin; block < end; ++block) {
        if (keys[block] > cut.key || (keys[block] == cut.key && ties++ < cut.ties)) {
            *out++ = static_cast<float>(block);
        }
    }
}

// Grid: tokens. It writes the bits of all pages up to the token's own.
BP_KERNEL(mark_blocks, MarkArguments, kRowThreads, 1) {
    begin_kernel();
    const size_t token = blockIdx.x;
    uint32_t *words = args.visible + token * args.stride;
    const uint32_t tail = complete_blocks(args.step, blockIdx.x, args.block_size) * args.block_size;
    const uint32_t end = (args.step.positions[token] / kPage + 1) * kPage;
    for (uint32_t first = 32 * threadIdx.x; first < end; first += 32 * kRowThreads) {
        words[first / 32] = first >= tail ? ~0U : tail - first < 32 ? ~0U << (tail - first) : 0;
    }
    __syncthreads();
    const uint32_t bits = args.block_size < 32 ? (1U << args.block_size) - 1 : ~0U;
    for (uint32_t i = threadIdx.x; i < args.count; i += kRowThreads) {
        const float block = args.lists[token * args.count + i];
        if (block >= 0 && block * args.block_size < tail) {
            const uint32_t begin = static_cast<uint32_t>(block) * args.block_size;
            for (uint32_t first = begin; first < begin + args.block_size; first += 32) {
                atomicOr(words + first / 32, bits << first % 32);
            }
        }
    }
}

} // namespace backplane::cuda
