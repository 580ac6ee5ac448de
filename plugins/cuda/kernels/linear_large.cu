// Products with many tokens, which take as long as the tensor cores do.
//
// A block multiplies 256 rows by 128 tokens. The tokens stream through shared memory a slab at a
// time, while each warp expands its two tiles of weights in registers. In a gated product the later
// four warps have the gate's rows. Where that makes too few blocks for the card, several split the
// slabs, and the last to finish adds up their sums.
#include "product.cuh"
#include "stage_ring.cuh"

namespace backplane::cuda {
namespace {

constexpr int kTiles = kLargeTilesPerWarp;
constexpr int kOctets = kBlockTokens / 8;
constexpr uint32_t kThreads = kLargeWarps * kWarpSize;
constexpr uint32_t kWarpRows = kTiles * kTileRows;
constexpr uint32_t kRows = kLargeRows;

using Sums = float[kTiles][kOctets][4];

struct SlabRange {
    uint32_t begin;
    uint32_t end;
};

template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], uint32_t slab_count,
                        SlabRange range, Ring &ring, Sums &sums) {
    // Half a slab at a time leaves registers for the next slab.
    constexpr int kSteps = kSlabSteps / 2;
    constexpr uint32_t kPrefetchSlabs = 3;
    Slab slabs[kTiles];
    const auto load = [&](uint32_t slab) {
        BP_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
            slabs[tile].load(tiles[tile], min(slab, range.end - 1), slab_count);
            prefetch_range(tiles[tile] +
                               min(slab + kPrefetchSlabs, range.end - 1) * Slab::kSize.own,
                           Slab::kSize.own);
        }
        __syncwarp();
    };

    load(range.begin);
    for (uint32_t slab = range.begin; slab < range.end; ++slab) {
        uint32_t right = 0;
        BP_UNROLL
        for (int first = 0; first < kSlabSteps; first += kSteps) {
            uint4 left[kTiles][kSteps];
            BP_UNROLL
            for (int i = 0; i < kTiles * kSteps; ++i) {
                left[i / kSteps][i % kSteps] = fragment(slabs[i / kSteps], first + i % kSteps);
            }
            if (first == 0) {
                right = ring.acquire(slab - range.begin);
            }
            multiply_shared(sums, left, right + first * 2 * kCoreBytes, 4 * kOctetWords, [&] {
                if (first != 0) {
                    load(slab + 1);
                }
            });
        }
        ring.release();
    }
}

// True in the block that now has the whole sums. They are added in the same order whichever it is.
BP_DEVICE bool join_splits(const LinearArguments &args, uint32_t tokens, Sums &sums) {
    constexpr uint32_t kBlockFours = kTiles * kOctets * kThreads;
    const uint32_t team = blockIdx.y * gridDim.x + blockIdx.x;
    float4 *partials = reinterpret_cast<float4 *>(args.partial_sums) +
                       team * gridDim.z * kBlockFours + threadIdx.x;
    const auto for_each_four = [&](uint32_t split, auto body) {
        BP_UNROLL
        for (int i = 0; i < kTiles * kOctets; ++i) {
            if (8 * (i % kOctets) < tokens) {
                body(sums[i / kOctets][i % kOctets], partials + split * kBlockFours + i * kThreads);
            }
        }
    };

    for_each_four(blockIdx.z, [](float(&own)[4], float4 *partial) {
        *partial = {own[0], own[1], own[2], own[3]};
        own[0] = own[1] = own[2] = own[3] = 0;
    });
    if (!is_last_to_arrive(args.counters + team, gridDim.z)) {
        return false;
    }
    for (uint32_t split = 0; split < gridDim.z; ++split) {
        for_each_four(split, [](float(&own)[4], const float4 *partial) {
            const float4 four = __ldcg(partial);
            own[0] += four.x;
            own[1] += four.y;
            own[2] += four.z;
            own[3] += four.w;
        });
    }
    return true;
}

// Results pass through shared memory, where gates meet their rows and writes become contiguous.
constexpr uint32_t kPassTokens = 32;
constexpr uint32_t kPitch = kRows + 4; // spreads a quad's tokens over the banks

BP_DEVICE void stage_results(const Sums &sums, int pass, float *staged) {
    float *corner = staged + 2 * quad_lane() * kPitch + warp_index() * kWarpRows + quad_index();
    BP_UNROLL
    for (int octet = 0; octet < kPassTokens / 8; ++octet) {
        BP_UNROLL
        for (int i = 0; i < 4 * kTiles; ++i) {
            corner[(8 * octet + i % 2) * kPitch + i / 2 * 8] =
                sums[i / 4][pass * kPassTokens / 8 + octet][i % 4];
        }
    }
}

BP_DEVICE_CALL void write_results(const Product &shared_product, const float *staged,
                                  const uint32_t *order, Batch pass, uint32_t first_row) {
    const Product product = shared_product; // in registers, where no store can seem to change it
    const ValueForms &out = product.out;
    const uint32_t rows = product.gate.tiles ? kRows / 2 : kRows;
    const uint32_t tokens = pass.count;
    const auto result = [&](uint32_t token, uint32_t row) {
        const float *sum = staged + token * kPitch + row;
        return finish(product, pass.expert * out.width + first_row + row, *sum,
                      product.gate.tiles ? sum[kRows / 2] : 0);
    };

    // A thread keeps its row, and has the residuals of many tokens in flight before it stores.
    constexpr uint32_t kInFlight = 16;
    const uint32_t own_row = first_row + threadIdx.x;
    if (out.floats && threadIdx.x < rows && own_row < out.width) {
        for (uint32_t first = 0; first < tokens; first += kInFlight) {
            uint32_t out_rows[kInFlight];
            float residuals[kInFlight];
            BP_UNROLL
            for (uint32_t i = 0; i < kInFlight; ++i) {
                out_rows[i] = output_row(order, pass, min(first + i, tokens - 1));
                residuals[i] = residual(product, out_rows[i], own_row);
            }
            BP_UNROLL
            for (uint32_t i = 0; i < kInFlight; ++i) {
                if (first + i < tokens) {
                    out.floats[size_t{out_rows[i]} * out.width + own_row] =
                        result(first + i, threadIdx.x) + residuals[i];
                }
            }
        }
    }

    // A warp writes one pair of eight tokens at a time: 128 contiguous bytes. Experts write none.
    if (out.operand) {
        for (uint32_t token = quad_index(); token < tokens; token += 8) {
#pragma unroll 2
            for (uint32_t i = threadIdx.x / kWarpSize; i < rows / 8; i += kLargeWarps) {
                const uint32_t row =
                    i / kLanePairs * kSlabColumns + quad_lane() * 32 + i % kLanePairs * 2;
                if (first_row + row < out.width) {
                    const auto complete = [&](uint32_t at) {
                        return result(token, at) +
                               residual(product, pass.first + token, first_row + at);
                    };
                    write_operand_pair(out, pass.first + token, first_row + row,
                                       {complete(row), complete(row + 1)});
                }
            }
        }
    }
}

} // namespace

// Grid: blocks of tokens, then of rows, so that the blocks which share weights run together. With
// experts it is rows and then batches, which share their tokens but seldom their weights. Last come
// the splits.
BP_KERNEL(linear_large, LinearArguments, kThreads, 1) {
    begin_kernel();
    const bool has_experts = args.routing.routes != nullptr;
    const uint32_t token_block = has_experts ? blockIdx.y : blockIdx.x;
    const uint32_t first_token = token_block * kBlockTokens;
    const Batch batch = has_experts
                            ? args.routing.batches[token_block]
                            : Batch{0, first_token, min(kBlockTokens, args.tokens - first_token)};
    if (batch.count == 0) {
        return;
    }

    uint32_t block = has_experts ? blockIdx.x : blockIdx.y;
    const Product &product = find_product(args, block);
    const uint32_t team_size = product.gate.tiles ? kLargeWarps / 2 : kLargeWarps;
    const PackedMatrix &matrix = warp_index() < team_size ? product.main : product.gate;
    const std::byte *tiles[kTiles];
    BP_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
        const uint32_t index = (block * team_size + warp_index() % team_size) * kTiles + tile;
        tiles[tile] = tile_at(matrix, product.out.width, batch.expert, index);
    }

    const SlabRange range{args.slab_count * blockIdx.z / gridDim.z,
                          args.slab_count * (blockIdx.z + 1) / gridDim.z};
    const uint32_t *operand = reinterpret_cast<const uint32_t *>(args.operand) +
                              (size_t{token_block} * args.slab_count + range.begin) * kSlabWords;
    auto ring =
        make_ring<kLargeStageBytes>(args.stage_count, range.end - range.begin,
                                    [=](uint32_t slab) { return operand + slab * kSlabWords; });
    Sums sums = {};
    with_slab_type(matrix.type, [&]<class Slab>(Slab) {
        multiply<Slab>(tiles, args.slab_count, range, ring, sums);
    });
    if (gridDim.z > 1 && !join_splits(args, batch.count, sums)) {
        return;
    }

    auto *staged = reinterpret_cast<float *>(shared_memory);
    BP_UNROLL
    for (int pass = 0; pass < kBlockTokens / kPassTokens; ++pass) {
        const uint32_t done = pass * kPassTokens;
        if (done < batch.count) {
            __syncthreads();
            stage_results(sums, pass, staged);
            __syncthreads();
            write_results(product, staged, args.routing.order,
                          {batch.expert, batch.first + done, min(kPassTokens, batch.count - done)},
                          block * team_size * kWarpRows);
        }
    }
}

} // namespace backplane::cuda
