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

// How far ahead weights are brought into the L2 cache.
constexpr uint32_t kPrefetchSlabs = 3;

struct SlabRange {
    uint32_t begin;
    uint32_t end;
};

template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], uint32_t slab_count,
                        SlabRange range, Ring &ring, Sums &sums) {
    // Half a slab at a time leaves registers for the next slab.
    constexpr int kSteps = kSlabSteps / 2;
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

// These follow the staged results in shared memory.
struct TokenScales {
    float main[kBlockTokens]; // what the sums of the product and of its gate are multiplied by
    float gate[kBlockTokens];
    float inverse_output[kBlockTokens];
};

BP_DEVICE TokenScales &token_scales() {
    return *reinterpret_cast<TokenScales *>(shared_memory + sizeof(float) * kPassTokens * kPitch);
}

// `first_input` is the operand's row for the first token of the batch.
BP_DEVICE void find_token_scales(const LinearArguments &args, const Product &product, Batch batch,
                                 uint32_t first_input, bool writes_scales) {
    const uint32_t member = min(threadIdx.x, batch.count - 1);
    const float scale = args.scales ? args.scales[first_input + member] : 1;
    const Ranges ranges{*product.main.range, *Ranges::of_gate(product)};
    const float output_scale = ranges.output_scale(product, scale * kScaledBound);
    if (writes_scales) {
        product.out.scales[batch.first + member] = output_scale;
    }
    __syncthreads(); // the ring is no longer read
    if (threadIdx.x < kBlockTokens) {
        token_scales().main[threadIdx.x] = scale * ranges.main.scale;
        token_scales().gate[threadIdx.x] = scale * ranges.gate.scale;
        token_scales().inverse_output[threadIdx.x] = inverse_of_power(output_scale);
    }
}

BP_DEVICE void stage_results(const Sums &sums, int pass, const float *scales, float *staged) {
    float *corner = staged + 2 * quad_lane() * kPitch + warp_index() * kWarpRows + quad_index();
    BP_UNROLL
    for (int octet = 0; octet < kPassTokens / 8; ++octet) {
        const float2 scale =
            reinterpret_cast<const float2 *>(scales + pass * kPassTokens + 8 * octet)[quad_lane()];
        BP_UNROLL
        for (int i = 0; i < 4 * kTiles; ++i) {
            corner[(8 * octet + i % 2) * kPitch + i / 2 * 8] =
                sums[i / 4][pass * kPassTokens / 8 + octet][i % 4] *
                (i % 2 == 0 ? scale.x : scale.y);
        }
    }
}

// So few warps hide no latency for each other. Both forms therefore take many results through each
// stage of their work together, with no branch between them.

// A thread keeps its row. It asks for all its residuals first, but with experts for each part of
// them once `order` has told where they are.
BP_DEVICE void write_floats(const Product &product, const float *staged, const uint32_t *order,
                            Batch pass, uint32_t row) {
    constexpr int kAtOnce = 16;
    float residuals[kPassTokens] = {};
    if (product.residual && !order) {
        BP_UNROLL
        for (uint32_t i = 0; i < kPassTokens; ++i) {
            residuals[i] = residual(product, pass.first + min(i, pass.count - 1), row);
        }
    }
    BP_UNROLL
    for (uint32_t first = 0; first < kPassTokens; first += kAtOnce) {
        float sums[kAtOnce];
        float gates[kAtOnce];
        uint32_t tokens[kAtOnce];
        BP_UNROLL
        for (uint32_t i = 0; i < kAtOnce; ++i) {
            tokens[i] = output_row(order, pass, min(first + i, pass.count - 1));
            sums[i] = staged[(first + i) * kPitch + threadIdx.x];
            gates[i] = staged[(first + i) * kPitch + (threadIdx.x + kRows / 2) % kRows];
        }
        if (product.residual && order) {
            BP_UNROLL
            for (uint32_t i = 0; i < kAtOnce; ++i) {
                residuals[first + i] = residual(product, tokens[i], row);
            }
        }
        finish(product, [&](int) { return pass.expert * product.out.width + row; }, sums, gates);
        BP_UNROLL
        for (uint32_t i = 0; i < kAtOnce; ++i) {
            if (first + i < pass.count) {
                product.out.floats[size_t{tokens[i]} * product.out.width + row] =
                    sums[i] + residuals[first + i];
            }
        }
    }
}

// One slab of the operand, which has no residual and no experts. A thread has four neighbouring
// rows for one token of each eight, so that a warp stores 128 contiguous bytes at a time.
BP_DEVICE void write_operand_slab(const Product &product, const float *staged, Batch pass,
                                  uint32_t first_row) {
    constexpr int kCount = 4 * kPassTokens / 8;
    const uint32_t own = 32 * quad_lane() + 4 * warp_index();
    const auto row_of = [&](int i) { return first_row + own + i % 4; };
    const auto token_of = [&](int i) { return i / 4 * 8 + quad_index(); };
    float sums[kCount];
    float gates[kCount];
    BP_UNROLL
    for (int i = 0; i < kCount; i += 4) {
        const auto *four = reinterpret_cast<const float4 *>(staged + token_of(i) * kPitch + own);
        const float4 both[] = {four[0], four[product.gate.tiles ? kRows / 8 : 0]};
        memcpy(sums + i, both, sizeof(float4));
        memcpy(gates + i, both + 1, sizeof(float4));
    }
    finish(product, row_of, sums, gates);
    BP_UNROLL
    for (int i = 0; i < kCount; i += 2) {
        const float inverse =
            token_scales().inverse_output[pass.first % kBlockTokens + token_of(i)];
        if (token_of(i) < pass.count) {
            write_operand_pair(product.out, pass.first + token_of(i), row_of(i),
                               {sums[i] * inverse, sums[i + 1] * inverse});
        }
    }
}

BP_DEVICE_CALL void write_results(const Product &shared_product, const uint32_t *order, Batch pass,
                                  uint32_t first_row) {
    const Product product = shared_product; // in registers, where no store can seem to change it
    const auto *staged = reinterpret_cast<const float *>(shared_memory);
    const uint32_t rows =
        min(product.gate.tiles ? kRows / 2 : kRows, product.out.width - first_row);
    if (product.out.floats && threadIdx.x < rows) {
        write_floats(product, staged, order, pass, first_row + threadIdx.x);
    }
    for (uint32_t row = 0; product.out.operand && row < rows; row += kSlabColumns) {
        write_operand_slab(product, staged + row, pass, first_row + row);
    }
}

// So that only the first pass waits for memory.
BP_DEVICE void prefetch_residuals(const Product &product, Batch batch, uint32_t first_row) {
    constexpr uint32_t kLineFloats = 32;
    const uint32_t row = first_row + threadIdx.x % (kRows / kLineFloats) * kLineFloats;
    for (uint32_t token = threadIdx.x / (kRows / kLineFloats);
         row < product.out.width && token < batch.count;
         token += kThreads / (kRows / kLineFloats)) {
        prefetch_line(product.residual + size_t{batch.first + token} * product.out.width + row);
    }
}

} // namespace

// Grid: blocks of tokens, then of rows, so that the blocks which share weights run together. With
// experts it is rows and then batches, which share their tokens but seldom their weights. Last come
// the splits.
BP_KERNEL(linear_large, LinearArguments, kThreads, 1) {
    release_next_kernel();
    const bool has_experts = args.routing.routes != nullptr;
    if (has_experts) {
        await_previous_kernel(); // the weights are not known before
    }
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
    const uint32_t slab_bytes = slab_size(matrix.type).own;
    BP_UNROLL
    for (const std::byte *tile : tiles) {
        prefetch_range(tile + range.begin * slab_bytes,
                       min(kPrefetchSlabs, range.end - range.begin) * slab_bytes);
    }
    prefetch_line(matrix.range);
    await_previous_kernel();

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

    const uint32_t first_row = block * team_size * kWarpRows;
    if (product.residual && !has_experts) {
        prefetch_residuals(product, batch, first_row);
    }
    find_token_scales(args, product, batch, first_token, product.out.scales && block == 0);
    const float *scales = warp_index() < team_size ? token_scales().main : token_scales().gate;
    auto *staged = reinterpret_cast<float *>(shared_memory);
    BP_UNROLL
    for (int pass = 0; pass < kBlockTokens / kPassTokens; ++pass) {
        const uint32_t done = pass * kPassTokens;
        if (done < batch.count) {
            __syncthreads();
            stage_results(sums, pass, scales, staged);
            __syncthreads();
            write_results(product, args.routing.order,
                          {batch.expert, batch.first + done, min(kPassTokens, batch.count - done)},
                          first_row);
        }
    }
}

} // namespace backplane::cuda
