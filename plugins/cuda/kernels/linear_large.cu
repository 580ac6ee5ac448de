// Matmuls with many tokens, which take as long as the tensor cores do.
//
// A block multiplies 256 rows by 128 tokens. The tokens stream through shared memory a slab at a
// time, while each warp expands its tiles of weights in registers. In a gated matmul the later
// half of the warps have the gate's rows. Where that makes too few blocks for the card, several
// split the slabs, and join_splits adds up their sums.
#include "matmul.cuh"
#include "stage_ring.cuh"

namespace backplane::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// One warp issues too few instructions to expand weights as fast as these tensor cores take them,
// so there are many warps. The ring leaves room to stage all results at once.
constexpr int kTiles = 1;
constexpr uint32_t kStagedTokens = kBlockTokens;
constexpr bool kCanPair = true;
#else
// Two tiles share each load of tokens from shared memory.
constexpr int kTiles = 2;
constexpr uint32_t kStagedTokens = 32;
constexpr bool kCanPair = false;
#endif

constexpr int kOctets = kBlockTokens / 8;
constexpr uint32_t kWarps = kLargeTiles / kTiles;
constexpr uint32_t kThreads = kWarps * kWarpSize;
constexpr uint32_t kWarpRows = kTiles * kTileRows;
constexpr uint32_t kRows = kLargeRows;

using Sums = float[kTiles][kOctets][4];

// How far ahead weights are brought into the L2 cache.
constexpr uint32_t kPrefetchSlabs = 3;

struct SlabRange {
    uint32_t begin;
    uint32_t end;
    uint32_t prefetched_end; // 0 where no slab is asked for ahead
};

constexpr uint32_t kOctetBytes = sizeof(uint32_t) * kOctetWords;

// Past the end of the range it loads the last slab again.
template <class Slab>
BP_DEVICE void load_slab(Slab &slab, const std::byte *tile, uint32_t index, TileShape shape,
                         SlabRange range) {
    slab.load(tile, min(index, range.end - 1), shape);
    if (index + kPrefetchSlabs < range.prefetched_end) {
        prefetch_lines(tile + (index + kPrefetchSlabs) * kSlabBytes<Slab::kType>,
                       kSlabBytes<Slab::kType>);
    }
    __syncwarp();
}

template <class Slab, int Steps>
BP_DEVICE void expand(const Slab &slab, int first_step, uint4 (&left)[Steps]) {
    BP_UNROLL
    for (int step = 0; step < Steps; ++step) {
        left[step] = fragment(slab, first_step + step);
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr FloatLoads kFloatLoads = FloatLoads::kOnce;

// Returns for how many octets of tokens there is an instruction.
BP_DEVICE uint32_t octets_for(uint32_t tokens) {
    return tokens <= 32 ? 4 : tokens <= 48 ? 6 : tokens <= 64 ? 8 : tokens <= 96 ? 12 : 16;
}

// While one group of four warps multiplies, the other three expand their weights.
template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], TileShape shape, SlabRange range,
                        uint32_t octets, Ring &ring, Sums &sums) {
    Slab slab;
    load_slab(slab, tiles[0], range.begin, shape, range);
    pin(sums);
#pragma unroll 1
    for (uint32_t index = range.begin; index < range.end; ++index) {
        uint4 left[kSlabSteps];
        expand(slab, 0, left);
        const uint32_t right = ring.acquire(index - range.begin);
        const auto run = [&]<int Octets>() {
            start_matmuls<Octets>(sums[0], left, right, kOctetBytes);
            load_slab(slab, tiles[0], index + 1, shape, range);
            await_matmuls<0>();
        };
        if (octets == 16) {
            run.template operator()<16>();
        } else if (octets == 8) {
            run.template operator()<8>();
        } else if (octets == 4) {
            run.template operator()<4>();
        } else if (octets == 6) {
            run.template operator()<6>();
        } else {
            run.template operator()<12>();
        }
        pin(sums);
        ring.release();
    }
}

#else

constexpr FloatLoads kFloatLoads = FloatLoads::kCached;

// Returns how many octets of tokens are multiplied.
BP_DEVICE uint32_t octets_for(uint32_t tokens) {
    return tokens <= kBlockTokens / 2 ? kOctets / 2 : kOctets;
}

template <class Slab, class Ring>
BP_DEVICE void multiply(const std::byte *const (&tiles)[kTiles], TileShape shape, SlabRange range,
                        uint32_t octets, Ring &ring, Sums &sums) {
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
                            octets < kOctets);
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

// The product A x of the updates follows the input through the ring, from `first_stage` on. It has
// scales of its own, to which the sums change for the while. The limits on that change matter only
// where one of the two products is zero.
template <class Ring>
BP_DEVICE void add_updates(const LinearArguments &args, const Matmul &matmul, bool of_gate,
                           uint32_t first_row, uint32_t first_stage, Ring &ring, Sums &sums) {
    const Updates &updates = args.updates;
    const float matrix_scale = (of_gate ? matmul.gate : matmul.main).range->scale;
    const auto rescale = [&](bool back) {
        BP_UNROLL
        for (int i = 0; i < 2 * kOctets; ++i) {
            const uint32_t token = blockIdx.x * kBlockTokens + i / 2 * 8 + 2 * quad_lane() + i % 2;
            const float ratio = (args.scales ? args.scales[token] : 1) *
                                inverse_of_power(updates.scales[token]) * matrix_scale;
            const float factor = fminf(fmaxf(ratio, 0x1p-100f), 0x1p60f);
            BP_UNROLL
            for (int j = 0; j < 2 * kTiles; ++j) {
                sums[j / 2][i / 2][j % 2 * 2 + i % 2] *= back ? inverse_of_power(factor) : factor;
            }
        }
    };
    rescale(false);
#pragma unroll 1
    for (uint32_t slab = 0; slab * kSlabColumns < updates.rank; ++slab) {
        uint4 left[kTiles][kSlabSteps];
        BP_UNROLL
        for (int i = 0; i < 4 * kTiles; ++i) {
            const auto load = [&](uint32_t below) {
                const uint32_t row = first_row + i / 4 * kTileRows + quad_index() + below;
                return load_expansion(updates, expansions_of(args, matmul)[of_gate],
                                      min(row, matmul.out.width - 1),
                                      slab * kSlabColumns + 32 * quad_lane() + i % 4 * 8);
            };
            const uint4 upper = load(0);
            const uint4 lower = load(8);
            left[i / 4][i % 4 * 2] = {upper.x, lower.x, upper.y, lower.y};
            left[i / 4][i % 4 * 2 + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
        multiply_shared(sums, left, ring.acquire(first_stage + slab), kOctetBytes);
        ring.release();
    }
    rescale(true);
}

// Returns the scale of a token's results as an operand, where its input has this scale.
BP_DEVICE float output_scale_of(const LinearArguments &args, const Matmul &matmul,
                                const Ranges &ranges, uint32_t token, float scale) {
    return ranges.output_scale(
        matmul, scale * kScaledBound,
        args.updates.rank != 0
            ? update_bounds(args, matmul, args.updates.scales[token] * kScaledBound)
            : float2{});
}

// A lane's four sums for one of a block's tiles and eight tokens, in the split `split`.
BP_DEVICE float4 *partial_sums(const LinearArguments &args, uint32_t split, uint32_t tile,
                               uint32_t octet) {
    const uint32_t block = (blockIdx.y * gridDim.x + blockIdx.x) * args.split_count + split;
    return reinterpret_cast<float4 *>(args.partial_sums) +
           ((block * kOctets + octet) * kLargeTiles + tile) * kWarpSize + lane_index();
}

BP_DEVICE void write_partial_sums(const LinearArguments &args, uint32_t tokens, const Sums &sums) {
    BP_UNROLL
    for (int i = 0; i < kTiles * kOctets; ++i) {
        const float(&own)[4] = sums[i / kOctets][i % kOctets];
        if (8 * (i % kOctets) < tokens) {
            *partial_sums(args, blockIdx.z, threadIdx.x / kWarpSize * kTiles + i / kOctets,
                          i % kOctets) = {own[0], own[1], own[2], own[3]};
        }
    }
}

// Results pass through shared memory, where gates meet their rows and writes become contiguous.
// Each crew of eight warps then writes a pass of them at a time.
constexpr uint32_t kPassTokens = 32;
constexpr uint32_t kCrewThreads = 8 * kWarpSize;
constexpr uint32_t kPitch = kRows + 4; // spreads a quad's tokens over the banks

// These follow the staged results in shared memory.
struct TokenScales {
    float sums[2][kBlockTokens]; // what those of the matmul and of its gate are multiplied by
    float inverse_output[kBlockTokens];
};

BP_DEVICE TokenScales &token_scales() {
    return *reinterpret_cast<TokenScales *>(shared_memory + sizeof(float) * kStagedTokens * kPitch);
}

// `first_input` is the operand's row for the first token of the batch. It waits until no warp
// reads the ring any more.
BP_DEVICE void find_token_scales(const LinearArguments &args, const Matmul &matmul, Batch batch,
                                 uint32_t first_input, bool writes_scales) {
    const uint32_t member = min(threadIdx.x % kBlockTokens, batch.count - 1);
    const float scale = args.scales ? args.scales[first_input + member] : 1;
    const Ranges ranges{*matmul.main.range, *Ranges::of_gate(matmul)};
    const float output_scale = output_scale_of(args, matmul, ranges, first_input + member, scale);
    __syncthreads();
    if (threadIdx.x < kBlockTokens) {
        token_scales().sums[0][threadIdx.x] = scale * ranges.main.scale;
        token_scales().sums[1][threadIdx.x] = scale * ranges.gate.scale;
        token_scales().inverse_output[threadIdx.x] = inverse_of_power(output_scale);
        if (writes_scales) {
            matmul.out.scales[batch.first + member] = output_scale;
        }
    }
}

// Registers cannot be indexed, so each batch of staged tokens has its own code.
BP_DEVICE void stage_results(const Sums &sums, uint32_t first_token, const float *scales,
                             float *staged) {
    float *corner =
        staged + 2 * quad_lane() * kPitch + threadIdx.x / kWarpSize * kWarpRows + quad_index();
    BP_UNROLL
    for (int first = 0; first < kOctets; first += kStagedTokens / 8) {
        if (8 * first != first_token) {
            continue;
        }
        BP_UNROLL
        for (int octet = 0; octet < kStagedTokens / 8; ++octet) {
            const float2 scale =
                reinterpret_cast<const float2 *>(scales + 8 * (first + octet))[quad_lane()];
            BP_UNROLL
            for (int i = 0; i < 4 * kTiles; ++i) {
                corner[(8 * octet + i % 2) * kPitch + i / 2 * 8] =
                    sums[i / 4][first + octet][i % 4] * (i % 2 == 0 ? scale.x : scale.y);
            }
        }
    }
}

// Writes the results of one pass in 128 rows. A thread has four neighbouring rows for one token of
// each eight, chosen so that a warp stores contiguous bytes. So few warps hide no latency for each
// other, and therefore all 16 results go through each stage of the work together.
class ResultWriter {
public:
    // It asks for the residuals. `first_row` counts in the matmul, and `staged_row` in the block.
    BP_DEVICE ResultWriter(const Matmul &matmul, const uint32_t *order, Batch pass,
                           uint32_t first_row, uint32_t staged_row)
        : matmul_(matmul), pass_(pass), member_(matmul.out.operand ? quad_index() : crew_warp()),
          staged_row_(staged_row +
                      (matmul.out.operand ? 32 * quad_lane() + crew_warp() * 4 : 4 * lane_index())),
          row_(first_row + staged_row_),
          is_real_(row_ < matmul.out.width && !(matmul.gate.tiles && staged_row != 0)) {
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            tokens_[i] = output_row(order, pass, min(member_ + 8 * i, pass.count - 1));
        }
        if (is_real_ && matmul.residual && matmul.out.width % 4 == 0) {
            BP_UNROLL
            for (int i = 0; i < kTokens; ++i) {
                residuals_[i] = *reinterpret_cast<const float4 *>(matmul.residual + index(i));
            }
        }
    }

    BP_DEVICE void write(const float *staged) const {
        if (!is_real_) {
            return;
        }
        float sums[4 * kTokens];
        float gates[4 * kTokens];
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            const auto *four =
                reinterpret_cast<const float4 *>(staged + (member_ + 8 * i) * kPitch + staged_row_);
            const float4 both[] = {four[0], matmul_.gate.tiles ? four[kRows / 8] : float4{}};
            memcpy(sums + 4 * i, both, sizeof(float4));
            memcpy(gates + 4 * i, both + 1, sizeof(float4));
        }
        const ValueForms &out = matmul_.out;
        finish(
            matmul_,
            [&](int i) { return pass_.expert * out.width + min(row_ + i % 4, out.width - 1); },
            sums, gates);

        if (out.operand) {
            auto *words =
                reinterpret_cast<uint32_t *>(out.operand) +
                operand_word(false, out.width / kSlabColumns, pass_.first + member_, row_);
            for_each_token([&](int i) {
                const float inverse =
                    token_scales().inverse_output[pass_.first % kBlockTokens + member_ + 8 * i];
                words[i * kOctetWords] =
                    to_halves(sums[4 * i] * inverse, sums[4 * i + 1] * inverse);
                words[i * kOctetWords + kWarpSize] =
                    to_halves(sums[4 * i + 2] * inverse, sums[4 * i + 3] * inverse);
            });
        } else if (out.width % 4 == 0) {
            for_each_token([&](int i) {
                *reinterpret_cast<float4 *>(out.floats + index(i)) = {
                    sums[4 * i] + residuals_[i].x, sums[4 * i + 1] + residuals_[i].y,
                    sums[4 * i + 2] + residuals_[i].z, sums[4 * i + 3] + residuals_[i].w};
            });
        } else {
            for_each_token([&](int i) {
                BP_UNROLL
                for (int j = 0; j < 4; ++j) {
                    if (row_ + j < out.width) {
                        out.floats[index(i) + j] =
                            sums[4 * i + j] + residual(matmul_, tokens_[i], row_ + j);
                    }
                }
            });
        }
    }

private:
    static constexpr int kTokens = kPassTokens / 8;

    static BP_DEVICE uint32_t crew_warp() { return threadIdx.x % kCrewThreads / kWarpSize; }

    BP_DEVICE size_t index(int i) const { return size_t{tokens_[i]} * matmul_.out.width + row_; }

    BP_DEVICE void for_each_token(auto body) const {
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            if (member_ + 8 * i < pass_.count) {
                body(i);
            }
        }
    }

    const Matmul &matmul_;
    Batch pass_;
    uint32_t member_;
    uint32_t staged_row_;
    uint32_t row_;
    bool is_real_;
    uint32_t tokens_[kTokens];
    float4 residuals_[kTokens] = {};
};

// So that only the first pass waits for memory.
BP_DEVICE void prefetch_residuals(const Matmul &matmul, Batch batch, uint32_t first_row) {
    constexpr uint32_t kLineFloats = 32;
    const uint32_t row = first_row + threadIdx.x % (kRows / kLineFloats) * kLineFloats;
    for (uint32_t token = threadIdx.x / (kRows / kLineFloats);
         row < matmul.out.width && token < batch.count; token += kThreads / (kRows / kLineFloats)) {
        prefetch_line(matmul.residual + size_t{batch.first + token} * matmul.out.width + row);
    }
}

// Grid: blocks of tokens, then of rows, so that the blocks which share weights run together. With
// experts it is rows and then batches, which share their tokens but seldom their weights. Last come
// the splits.
template <Factors Kind>
BP_DEVICE void multiply_block(const LinearArguments &args) {
    constexpr uint32_t kPacking = Kind == Factors::kFp8 ? 2 : 1; // elements in 16 bits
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
                          has_experts || gridDim.x < 4 ? end : 0};
    const TileShape shape{args.slab_count, matrix.scale_shift};
    const uint32_t slab_bytes = matrix.slab_bytes;
    BP_UNROLL
    for (const std::byte *tile : tiles) {
        prefetch_lines(tile + range.begin * slab_bytes,
                       min(kPrefetchSlabs, range.end - range.begin) * slab_bytes);
    }
    const uint32_t *operand =
        reinterpret_cast<const uint32_t *>(args.operand) +
        (size_t{token_block} * args.slab_count + range.begin) * (kSlabWords / kPacking);
    const uint32_t octets = Kind == Factors::kFp8 ? kOctets : octets_for(batch.count);
    const uint32_t own_stages = divide_up(range.end - range.begin, kPacking);
    const uint32_t update_stages = Kind == Factors::kHalves && blockIdx.z == 0
                                       ? divide_up(args.updates.rank, kSlabColumns)
                                       : 0;
    const auto stage_at = [=, &args](uint32_t stage) {
        return stage < own_stages
                   ? operand + stage * kSlabWords
                   : reinterpret_cast<const uint32_t *>(args.updates.operand) +
                         (blockIdx.x * update_stages + stage - own_stages) * kSlabWords;
    };
    auto ring = make_ring<kLargeStageBytes, kCanPair>(args.stage_count, own_stages + update_stages,
                                                      stage_at, octets * kOctetBytes);
    const uint32_t warp_row = (block * team_size + warp_index() % team_size) * kWarpRows;
    if (update_stages != 0 && lane_index() < kWarpRows) {
        prefetch_expansions(args, matmul, min(warp_row + lane_index(), matmul.out.width - 1));
    }
    await_previous_kernel();
    ring.start();
    if (gridDim.z == 1 && threadIdx.x < batch.count && lane_index() < 2) { // for find_token_scales
        prefetch_near(threadIdx.x == 0 ? matmul.main.range : Ranges::of_gate(matmul));
        if (args.scales) {
            prefetch_near(args.scales + first_token + threadIdx.x);
        }
    }
    if (update_stages != 0 && threadIdx.x < batch.count && lane_index() == 0) {
        prefetch_near(args.updates.scales + first_token + threadIdx.x);
    }
    Sums sums = {};
    if constexpr (Kind == Factors::kFp8) {
        multiply_fp8(tiles, shape, range, ring, sums);
    } else {
        with_slab_type<kFloatLoads>(matrix.layout, [&]<class Slab>(Slab) {
            multiply<Slab>(tiles, shape, range, octets, ring, sums);
        });
        if (update_stages != 0) {
            add_updates(args, matmul, warp_index() >= team_size, warp_row, own_stages, ring, sums);
        }
    }
    if (gridDim.z > 1) {
        write_partial_sums(args, batch.count, sums);
        return;
    }

    const uint32_t first_row = block * team_size * kWarpRows;
    if (matmul.residual && !has_experts) {
        prefetch_residuals(matmul, batch, first_row);
    }
    find_token_scales(args, matmul, batch, first_token, matmul.out.scales && block == 0);
    const float *scales = token_scales().sums[warp_index() >= team_size];
    auto *staged = reinterpret_cast<float *>(shared_memory);
#pragma unroll 1
    for (uint32_t first = 0; first < batch.count; first += kStagedTokens) {
        __syncthreads();
        stage_results(sums, first, scales, staged);
        __syncthreads();
#pragma unroll 1
        for (uint32_t done = first + threadIdx.x / kCrewThreads * kPassTokens;
             done < min(batch.count, first + kStagedTokens);
             done += kThreads / kCrewThreads * kPassTokens) {
            const Batch pass{batch.expert, batch.first + done,
                             min(kPassTokens, batch.count - done)};
            const ResultWriter lower(matmul, args.routing.order, pass, first_row, 0);
            const ResultWriter upper(matmul, args.routing.order, pass, first_row, kRows / 2);
            lower.write(staged + (done - first) * kPitch);
            upper.write(staged + (done - first) * kPitch);
        }
        if (kStagedTokens == kBlockTokens) { // which tells the compiler that the sums are dead
            break;
        }
    }
}

// Grid: the blocks of tokens and of rows that linear_large had; `Octets` times eight tokens, again
// for each half of the tiles. A lane adds the sums of the same lane there, always in the same
// order.
template <int Octets>
BP_DEVICE void join_splits(const LinearArguments &args) {
    constexpr int kCount = 4 * Octets;
    release_next_kernel();
    uint32_t block = blockIdx.y;
    const Matmul &matmul = find_matmul(args, block);
    const uint32_t tile_count = matmul.gate.tiles ? kLargeTiles / 2 : kLargeTiles;
    const uint32_t tile = blockIdx.z % 2 * kJoinTiles + threadIdx.x / kWarpSize;
    const uint32_t first_octet = blockIdx.z / 2 * Octets;
    const uint32_t first_token = blockIdx.x * kBlockTokens + 8 * first_octet + 2 * quad_lane();
    const uint32_t first_row = (block * tile_count + tile) * kTileRows + quad_index();
    const Ranges ranges{*matmul.main.range, *Ranges::of_gate(matmul)};
    await_previous_kernel();
    if (tile >= tile_count || first_token >= args.tokens) {
        return;
    }

    const auto token_of = [&](int i) { return first_token + i / 4 * 8 + i % 2; };
    const auto real_token = [&](int i) { return min(token_of(i), args.tokens - 1); };
    const auto row_of = [&](int i) { return min(first_row + i % 4 / 2 * 8, matmul.out.width - 1); };
    float scales[kCount];
    float residuals[kCount];
    BP_UNROLL
    for (int i = 0; i < kCount; ++i) {
        scales[i] = args.scales ? args.scales[real_token(i)] : 1;
        residuals[i] = residual(matmul, real_token(i), row_of(i));
    }
    const auto add_splits = [&](uint32_t own_tile, float scale, float(&sums)[kCount]) {
#pragma unroll(8 / Octets)
        for (uint32_t split = 0; split < args.split_count; ++split) {
            BP_UNROLL
            for (int octet = 0; octet < Octets; ++octet) {
                const float4 four = *partial_sums(args, split, own_tile, first_octet + octet);
                sums[4 * octet] += four.x;
                sums[4 * octet + 1] += four.y;
                sums[4 * octet + 2] += four.z;
                sums[4 * octet + 3] += four.w;
            }
        }
        BP_UNROLL
        for (int i = 0; i < kCount; ++i) {
            sums[i] *= scale * scales[i];
        }
    };
    float sums[kCount] = {};
    float gates[kCount] = {};
    add_splits(tile, ranges.main.scale, sums);
    if (matmul.gate.tiles) {
        add_splits(tile + tile_count, ranges.gate.scale, gates);
    }
    finish(matmul, row_of, sums, gates);
    const auto for_each_result = [&](auto body) {
        BP_UNROLL
        for (int i = 0; i < kCount; ++i) {
            if (token_of(i) < args.tokens && first_row + i % 4 / 2 * 8 < matmul.out.width) {
                body(i);
            }
        }
    };
    if (const ValueForms &out = matmul.out; out.floats) {
        for_each_result([&](int i) {
            out.floats[size_t{token_of(i)} * out.width + row_of(i)] = sums[i] + residuals[i];
        });
    } else {
        for_each_result([&](int i) {
            write(out, token_of(i), row_of(i), sums[i],
                  output_scale_of(args, matmul, ranges, token_of(i), scales[i]));
        });
    }
}

} // namespace

BP_KERNEL(linear_large, LinearArguments, kThreads, 1) {
    multiply_block<Factors::kHalves>(args);
}
BP_KERNEL(linear_large_fp8, LinearArguments, kThreads, 1) {
    multiply_block<Factors::kFp8>(args);
}

// Named for the tokens of a block.
BP_KERNEL(join_splits_8, LinearArguments, kJoinTiles *kWarpSize, 3) {
    join_splits<1>(args);
}
BP_KERNEL(join_splits_32, LinearArguments, kJoinTiles *kWarpSize, 3) {
    join_splits<4>(args);
}

} // namespace backplane::cuda
