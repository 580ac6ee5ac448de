// Matmuls with many tokens, which take as long as the tensor cores do.
//
// A block multiplies 256 rows by 128 tokens. The tokens stream through shared memory a slab at a
// time, while each warp expands its tiles of weights in registers. In a gated matmul the later
// half of the warps have the gate's rows. Where that makes too few blocks for the card, several
// split the slabs, and join_splits adds up their sums.
#include "../usual_layouts.hpp"
#include "large_results.cuh"
#include "stage_ring.cuh"

namespace backplane::cuda {
namespace {

struct SlabRange {
    uint32_t begin;
    uint32_t end;
    uint32_t prefetched_end; // 0 where no slab is asked for ahead
    uint32_t ahead;          // how far ahead weights are brought into the L2 cache
};

constexpr uint32_t kOctetBytes = sizeof(uint32_t) * kOctetWords;

// Past the end of the range it loads the last slab again.
template <class Slab>
BP_DEVICE void load_slab(Slab &slab, const std::byte *tile, uint32_t index, TileShape shape,
                         SlabRange range) {
    slab.load(tile, min(index, range.end - 1), shape);
    if (index + range.ahead < range.prefetched_end) {
        prefetch_lines(tile + (index + range.ahead) * kSlabBytes<Slab::kType>,
                       kSlabBytes<Slab::kType>);
    }
    __syncwarp();
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr FloatLoads kFloatLoads = FloatLoads::kOnce;

// Returns for how many octets of tokens there is an instruction.
BP_DEVICE uint32_t octets_for(uint32_t tokens) {
    return tokens <= 32 ? 4 : tokens <= 48 ? 6 : tokens <= 64 ? 8 : tokens <= 96 ? 12 : 16;
}

// Calls `body` with a result of octets_for, which is at most `Most`, as its template argument.
template <int Most>
BP_DEVICE void with_octets(uint32_t octets, auto body) {
    if (octets == Most) {
        body.template operator()<Most>();
    } else if (Most > 8 && octets == 8) {
        body.template operator()<8>();
    } else if (octets == 4) {
        body.template operator()<4>();
    } else if (Most == 8 || octets == 6) {
        body.template operator()<6>();
    } else if constexpr (Most > 8) {
        body.template operator()<12>();
    }
}

// While one group of four warps multiplies, the other three expand their weights.
template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], TileShape shape, SlabRange range,
                        uint32_t octets, Ring &ring, Sums &sums) {
    Slab slab;
    load_slab(slab, tiles[0], range.begin, shape, range);
    const Turns turns(__clusterSizeInBlocks() == 2); // They pay only for the weights that pair.
    pin(sums);
#pragma unroll 1
    for (uint32_t index = range.begin; index < range.end; ++index) {
        uint4 left[kSlabSteps];
        expand(slab, 0, left);
        const uint32_t right = ring.acquire(index - range.begin);
        with_octets<kOctets>(octets, [&]<int Octets>() BP_INLINE {
            turns.take();
            start_matmuls<Octets>(sums[0], left, right, kOctetBytes);
            turns.pass();
            load_slab(slab, tiles[0], index + 1, shape, range);
            await_matmuls<0>();
        });
        pin(sums);
        ring.release();
    }
}

// The same for the medium kernel, which has registers for half a slab's weights at a time.
template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], TileShape shape, SlabRange range,
                        uint32_t octets, Ring &ring, SumsOf<kMediumOctets> &sums) {
    constexpr int kSteps = kSlabSteps / 2;
    Slab slab;
    load_slab(slab, tiles[0], range.begin, shape, range);
    pin(sums);
#pragma unroll 1
    for (uint32_t index = range.begin; index < range.end; ++index) {
        uint32_t right = 0;
        BP_UNROLL
        for (int first = 0; first < kSlabSteps; first += kSteps) {
            uint4 left[kSteps];
            expand(slab, first, left);
            if (first == 0) {
                right = ring.acquire(index - range.begin);
            } else {
                load_slab(slab, tiles[0], index + 1, shape, range);
            }
            with_octets<kMediumOctets>(octets, [&]<int Octets>() BP_INLINE {
                start_matmuls<Octets>(sums[0], left, right + first * 2 * kCoreBytes, kOctetBytes);
                await_matmuls<0>();
            });
            pin(sums);
        }
        ring.release();
    }
}

#else

constexpr FloatLoads kFloatLoads = FloatLoads::kCached;

// Returns how many octets of tokens are multiplied.
BP_DEVICE uint32_t octets_for(uint32_t tokens) {
    return tokens <= kBlockTokens / 2 ? kOctets / 2 : kOctets;
}

template <class Slab, class Ring, int Octets>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], TileShape shape, SlabRange range,
                        uint32_t octets, Ring &ring, SumsOf<Octets> &sums) {
    // Half a slab at a time leaves registers for the next slab.
    constexpr int kSteps = kSlabSteps / 2;
    Slab slabs[kTiles];
    const auto load = [&](uint32_t slab) {
        BP_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
            load_slab(slabs[tile], tiles[tile], slab, shape, range);
        }
    };
    load(range.begin);
    for (uint32_t slab = range.begin; slab < range.end; ++slab) {
        uint32_t right = 0;
        BP_UNROLL
        for (int first = 0; first < kSlabSteps; first += kSteps) {
            uint4 left[kTiles][kSteps];
            BP_UNROLL
            for (int tile = 0; tile < kTiles; ++tile) {
                expand(slabs[tile], first, left[tile]);
            }
            if (first == 0) {
                right = ring.acquire(slab - range.begin);
            } else {
                load(slab + 1);
            }
            multiply_shared(sums, left, right + first * 2 * kCoreBytes, kOctetBytes,
                            octets < Octets);
        }
        ring.release();
    }
}

#endif

// The tensor cores take the weights as they lie. The sums are kept in units of the last slab's
// scale, and change their unit where the next has another.
template <class Ring>
BP_DEVICE void multiply_fp8(const std::byte *const (&tiles)[kTiles], TileShape shape,
                            SlabRange range, Ring &ring, Sums &sums) {
    constexpr int kSteps = kSlabSteps / 2;
    float units[kTiles][2] = {};
    const auto rescale = [&](int tile, int row, float factor) {
        BP_UNROLL
        for (int i = 0; i < 2 * kOctets; ++i) {
            sums[tile][i / 2][2 * row + i % 2] *= factor;
        }
    };

    // A stage has two slabs, and each has its own registers, so it has the time of both to arrive.
    Fp8Slab slabs[2][kTiles];
    const auto load = [&](int turn, uint32_t index) {
        BP_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
            load_slab(slabs[turn][tile], tiles[tile], index, shape, range);
        }
    };
    const auto take = [&](int turn, uint32_t index, uint32_t right) {
        uint4 left[kTiles][kSteps];
        BP_UNROLL
        for (int i = 0; i < 2 * kTiles; ++i) {
            const float scale = slabs[turn][i / 2].scale(i % 2);
            const float unit = fabsf(scale) < 0x1p-60f ? 0x1p-60f : scale;
            if (float &last = units[i / 2][i % 2]; unit != last) {
                rescale(i / 2, i % 2, __fdividef(last, unit));
                last = unit;
            }
        }
        BP_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
            memcpy(left[tile], slabs[turn][tile].own.words, sizeof left[tile]);
        }
        multiply_shared<Factors::kFp8>(sums, left, right + turn * kLargeStageBytes / 2,
                                       kOctetBytes / 2);
        load(turn, index + 2);
    };
    load(0, range.begin);
    load(1, range.begin + 1);
#pragma unroll 1
    for (uint32_t index = range.begin; index < range.end; index += 2) {
        const uint32_t right = ring.acquire((index - range.begin) / 2);
        take(0, index, right);
        if (index + 1 < range.end) {
            take(1, index + 1, right);
        }
        ring.release();
    }
    BP_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
        rescale(i / 2, i % 2, kFp8Divisor * units[i / 2][i % 2]);
    }
}

// Grid: blocks of tokens, then of rows, so that the blocks which share weights run together. With
// experts it is rows and then batches, which share their tokens but seldom their weights. Last come
// the splits.
template <Factors Kind, int Octets>
BP_DEVICE void multiply_block(const LinearArguments &args) {
    constexpr uint32_t kPacking = Kind == Factors::kFp8 ? 2 : 1; // elements in 16 bits
    release_next_kernel();
    constexpr bool kIsWhole = Octets == kOctets;
    const bool has_experts = kIsWhole && args.routing.routes != nullptr;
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
    const Matmul &matmul = find_matmul(args, block);
    const uint32_t team_size = matmul.gate.tiles ? kWarps / 2 : kWarps;
    const PackedMatrix &matrix = warp_index() < team_size ? matmul.main : matmul.gate;
    const std::byte *tiles[kTiles];
    BP_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
        const uint32_t index = (block * team_size + warp_index() % team_size) * kTiles + tile;
        tiles[tile] = tile_at(matrix, matmul.out.width, batch.expert, index);
    }

    // Where several blocks read the same weights, the L2 cache is too busy for prefetches.
    const uint32_t end = args.slab_count * (blockIdx.z + 1) / gridDim.z;
    const SlabRange range{args.slab_count * blockIdx.z / gridDim.z, end,
                          has_experts || gridDim.x < 4 ? end : 0, kIsWhole ? 3U : 1U};
    const TileShape shape{args.slab_count, matrix.scale_shift};
    const uint32_t slab_bytes = matrix.slab_bytes;
    BP_UNROLL
    for (const std::byte *tile : tiles) {
        prefetch_lines(tile + range.begin * slab_bytes,
                       min(range.ahead, range.end - range.begin) * slab_bytes);

        // The scales that slabs share lie apart from them.
        const uint32_t scales = args.slab_count * slab_bytes;
        if (range.prefetched_end != 0) {
            const uint32_t bytes = matrix.tile_bytes - scales;
            prefetch_lines(tile + scales + bytes * blockIdx.z / gridDim.z,
                           divide_up(bytes, gridDim.z));
        }
    }
    const uint32_t *operand =
        reinterpret_cast<const uint32_t *>(args.operand) +
        (size_t{token_block} * args.slab_count + range.begin) * (kSlabWords / kPacking);
    const uint32_t octets = Kind == Factors::kFp8 ? kOctets : octets_for(batch.count);
    constexpr bool kPairs = kIsWhole && kCanPair;
    auto ring = make_ring<Octets * kOctetBytes, kPairs>(
        args.stage_count, divide_up(range.end - range.begin, kPacking),
        [=](uint32_t stage) { return operand + stage * kSlabWords; }, octets * kOctetBytes);
    const uint32_t warp_row = (block * team_size + warp_index() % team_size) * kWarpRows;
    const bool has_updates = Kind == Factors::kHalves && args.updates.rank != 0;
    if (has_updates && lane_index() < kWarpRows) {
        prefetch_expansions(args, matmul, min(warp_row + lane_index(), matmul.out.width - 1));
    }
    await_previous_kernel();
    ring.start();
    if (threadIdx.x < batch.count && lane_index() < 2) { // for the scales of the results
        prefetch_near(threadIdx.x == 0 ? matmul.main.range : Ranges::of_gate(matmul));
        if (args.scales) {
            prefetch_near(args.scales + first_token + threadIdx.x);
        }
    }
    SumsOf<Octets> sums = {};
    if constexpr (Kind == Factors::kFp8) {
        multiply_fp8(tiles, shape, range, ring, sums);
    } else {
        with_slab_type<kFloatLoads>(matrix.layout, [&]<class Slab>(Slab) BP_INLINE {
            if constexpr (kIsWhole || is_usual(Slab::kType)) {
                multiply<Slab>(tiles, shape, range, octets, ring, sums);
            } else {
                __builtin_unreachable();
            }
        });
    }
    if (has_updates) {
        add_updates(args, matmul, warp_index() >= team_size, warp_row, first_token, blockIdx.z,
                    gridDim.z, sums);
    }
    if (gridDim.z > 1) {
        write_partial_sums(args, batch, matrix, sums);
        return;
    }

    const uint32_t first_row = block * team_size * kWarpRows;
    if (matmul.residual && !has_experts) {
        prefetch_residuals(matmul, batch, first_row);
    }
    find_token_scales(args, matmul, batch, first_token, matmul.out.scales && block == 0);
    const float *scales = token_scales().sums[warp_index() >= team_size];
    auto *staged = reinterpret_cast<float *>(&token_scales() + 1);
#pragma unroll 1
    for (uint32_t first = 0; first < batch.count; first += kStagedTokens<Octets>) {
        __syncthreads();
        stage_results(sums, first, scales, staged);
        __syncthreads();
        const uint32_t end = min(batch.count, first + kStagedTokens<Octets>);
#pragma unroll 1
        for (uint32_t done = first + threadIdx.x / kCrewThreads * kPassTokens; done < end;
             done += kThreads / kCrewThreads * kPassTokens) {
            const Batch pass{batch.expert, batch.first + done,
                             min(kPassTokens, batch.count - done)};
            const float *own = staged + (done - first) * kPitch;
            const auto writer = [&](uint32_t staged_row) {
                return ResultWriter(matmul, args.routing.order, pass, first_row, staged_row);
            };
            if constexpr (kIsWhole) { // It has the registers to ask for all residuals at once.
                const ResultWriter both[] = {writer(0), writer(kRows / 2)};
                both[0].write(own);
                both[1].write(own);
            } else {
#pragma unroll 1
                for (uint32_t staged_row = 0; staged_row < kRows; staged_row += kRows / 2) {
                    writer(staged_row).write(own);
                }
            }
        }
        // This tells the compiler that the sums are dead.
        if (kStagedTokens<Octets> == 8 * Octets) {
            break;
        }
    }
}

} // namespace

BP_KERNEL(linear_large, LinearArguments, kThreads, 1) {
    multiply_block<Factors::kHalves, kOctets>(args);
}
BP_KERNEL(linear_large_fp8, LinearArguments, kThreads, 1) {
    multiply_block<Factors::kFp8, kOctets>(args);
}

// The same for up to kMediumTokens, the usual layouts, and no experts. It leaves room on
// a multiprocessor for the small kernels before and after it, so that its start overlaps theirs.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
extern "C" __global__
__maxnreg__(88) void linear_medium(const __grid_constant__ LinearArguments args) {
#else
BP_KERNEL(linear_medium, LinearArguments, kThreads, 1) {
#endif
    multiply_block<Factors::kHalves, kMediumOctets>(args);
}

// Adds up the splits, always in the same order. Grid: kJoinTokens tokens; the blocks of rows that
// linear_large had. A thread has four rows.
BP_KERNEL(join_splits, LinearArguments, kJoinThreads, 4) {
    release_next_kernel();
    const uint32_t token = blockIdx.x * kJoinTokens + threadIdx.x / (kRows / 4);
    const uint32_t column = threadIdx.x % (kRows / 4) * 4;
    uint32_t block = blockIdx.y;
    const Matmul &matmul = find_matmul(args, block);
    const ValueForms &out = matmul.out;
    const uint32_t block_rows = matmul.gate.tiles ? kRows / 2 : kRows;
    const uint32_t first_row = block * block_rows + column;
    await_previous_kernel();
    if (token >= args.tokens || column >= block_rows || first_row >= out.width) {
        return;
    }

    const auto row_of = [&](int i) { return min(first_row + i, out.width - 1); };
    float residuals[4];
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        residuals[i] = residual(matmul, token, row_of(i));
    }
    const auto add_splits = [&](uint32_t first, float(&sums)[4]) {
        constexpr int kAtOnce = 8;
        const float *parts =
            args.partial_sums + (token * args.split_count * gridDim.y + blockIdx.y) * kRows + first;
#pragma unroll 1
        for (uint32_t split = 0; split < args.split_count; split += kAtOnce) {
            float4 fours[kAtOnce];
            BP_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
                fours[i] =
                    split + i < args.split_count
                        ? *reinterpret_cast<const float4 *>(parts + (split + i) * gridDim.y * kRows)
                        : float4{};
            }
            BP_UNROLL
            for (const float4 &four : fours) {
                sums[0] += four.x;
                sums[1] += four.y;
                sums[2] += four.z;
                sums[3] += four.w;
            }
        }
    };
    float sums[4] = {};
    float gates[4] = {};
    add_splits(column, sums);
    if (matmul.gate.tiles) {
        add_splits(column + block_rows, gates);
    }
    finish(matmul, row_of, sums, gates);
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        sums[i] = with_residual(matmul, sums[i], residuals[i]);
    }

    if (out.floats && out.width % 4 == 0) {
        *reinterpret_cast<float4 *>(out.floats + size_t{token} * out.width +
                                    first_row) = {sums[0], sums[1], sums[2], sums[3]};
        return;
    }
    const Ranges ranges{*matmul.main.range, *Ranges::of_gate(matmul)};
    const float scale =
        out.operand ? ranges.output_scale(args, matmul, token, args.scales ? args.scales[token] : 1)
                    : 1;
    BP_UNROLL
    for (int i = 0; i < 4; ++i) {
        if (first_row + i < out.width) {
            write(out, token, first_row + i, sums[i], scale);
        }
    }
}

} // namespace backplane::cuda
