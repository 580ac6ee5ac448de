// Matmuls with a few tokens, up to 32, which take as long as reading the weights does.
//
// A block has one or two tiles of rows, and its warps deal out their slabs. Weights go from global
// memory straight into registers, and there become the tensor cores' left operand; tokens are the
// right one, eight at a time.
#include "matmul.cuh"

namespace backplane::cuda {
namespace {

// A block's warps deal out the slabs of a matrix. In a gated matmul the second half of them are
// another team, which works on the gate.
struct Team {
    bool is_gated;
    uint32_t size;
    uint32_t member;
    const PackedMatrix &matrix;

    BP_DEVICE explicit Team(const Matmul &matmul, uint32_t warp = warp_index())
        : is_gated(matmul.gate.tiles), size(blockDim.x / kWarpSize / (is_gated ? 2 : 1)),
          member(warp < size ? warp : warp - size),
          matrix(warp < size ? matmul.main : matmul.gate) {}
};

// Past the last slab it loads nothing. A warp's first arrive while the kernel before ends. The many
// warps keep enough loads in flight: looking further ahead, or into the next matmul, slows them.
template <class Slab, int Tiles>
BP_DEVICE void load_slabs(Slab (&slabs)[Tiles], const std::byte *const (&tiles)[Tiles],
                          uint32_t index, TileShape shape) {
    BP_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
        if (index < shape.slab_count) {
            slabs[tile].load(tiles[tile], index, shape);
        }
    }
}

template <class Slab, int Tiles, int Octets>
BP_DEVICE void add_slab(const uint4 *operand, uint32_t tokens, const Slab (&slabs)[Tiles],
                        float (&sums)[Tiles][Octets][4]) {
    BP_UNROLL
    for (int step = 0; step < kSlabSteps; step += 2) {
        uint4 right[Octets];
        BP_UNROLL
        for (int octet = 0; octet < Octets; ++octet) {
            right[octet] = 8 * octet + quad_index() < tokens
                               ? operand[octet * (kOctetWords / 4) + step / 2 * kWarpSize]
                               : uint4{};
        }
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            const uint4 first = fragment(slabs[tile], step);
            const uint4 second = fragment(slabs[tile], step + 1);
            BP_UNROLL
            for (int octet = 0; octet < Octets; ++octet) {
                multiply_add(sums[tile][octet], first, right[octet].x, right[octet].y);
                multiply_add(sums[tile][octet], second, right[octet].z, right[octet].w);
            }
        }
    }
}

// The memory is idle while experts are chosen, so the first blocks ask for the weights of the batch
// that their place had last. A sum has the batches of the matmul before it. Elsewhere this is a
// guess, but with so many tokens most experts are chosen, and some block will want those weights.
template <int Tiles>
BP_DEVICE void prefetch_guessed_expert(const LinearArguments &args) {
    const Matmul &matmul = args.matmuls[0];
    const Team team(matmul);
    const uint32_t expert =
        min(__ldcg(&args.routing.batches[blockIdx.y].expert), args.routing.expert_count - 1);
    for (uint32_t tile = team.member; tile < Tiles; tile += team.size) {
        prefetch_range(tile_at(team.matrix, matmul.out.width, expert, blockIdx.x * Tiles + tile),
                       team.matrix.tile_bytes);
    }
}

// Grid: blocks of rows; with experts, batches. Shared memory: [warp][token][row] floats.
template <int Tiles, int Octets, bool HasExperts>
BP_DEVICE void linear_small(const LinearArguments &args) {
    constexpr uint32_t kRows = Tiles * kTileRows;
    release_next_kernel();

    Batch batch{.count = args.tokens};
    const uint4 *operand = reinterpret_cast<const uint4 *>(args.operand) + lane_index();
    uint32_t scaled_row = threadIdx.x; // whose scale this thread fetches
    if constexpr (HasExperts) {
        if (blockIdx.y < args.early_batches) {
            prefetch_guessed_expert<Tiles>(args);
        }
        await_previous_kernel(); // the weights are not known before
        batch = args.routing.batches[blockIdx.y];
        if (batch.count == 0) {
            return;
        }
        const uint32_t row = input_row(args.routing, batch, min(quad_index(), batch.count - 1));
        operand = reinterpret_cast<const uint4 *>(args.operand) +
                  operand_word(true, args.slab_count, row, 32 * quad_lane()) / 4;
        scaled_row = __shfl_sync(kAllLanes, row, 4 * threadIdx.x);
    }

    uint32_t block = blockIdx.x;
    const Matmul &matmul = find_matmul(args, block);
    const Team team(matmul);
    const std::byte *tiles[Tiles];
    BP_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
        tiles[tile] = tile_at(team.matrix, matmul.out.width, batch.expert, block * Tiles + tile);
    }

    __shared__ Ranges ranges;
    __shared__ float scales[8 * Octets];
    ranges.start_loading(matmul);
    const auto has_updates = [&] { return !HasExperts && args.updates.rank != 0; };

    float sums[Tiles][Octets][4] = {};
    with_slab_type(team.matrix.layout, [&]<class Slab>(Slab) {
        constexpr uint32_t kBytes = kSlabBytes<Slab::kType>;
        const TileShape shape{args.slab_count, team.matrix.scale_shift};
        Slab slabs[Tiles];
        load_slabs(slabs, tiles, team.member, shape);
        // The scales that slabs share lie apart from them.
        if ((Octets > 1 || HasExperts) && team.member == 0) {
            for (const std::byte *tile : tiles) {
                prefetch_lines(tile + args.slab_count * kBytes,
                               team.matrix.tile_bytes - args.slab_count * kBytes);
            }
        }
        if (has_updates() && threadIdx.x < kRows) {
            prefetch_expansions(args, matmul,
                                min(block * kRows + threadIdx.x, matmul.out.width - 1));
        }
        await_previous_kernel();
        if (args.scales && threadIdx.x < batch.count) {
            start_copy(scales + threadIdx.x, args.scales + scaled_row);
        }
        for (uint32_t index = team.member; index < args.slab_count; index += team.size) {
            // With more tokens a slab takes long enough for the next to reach the L2 cache.
            if (Octets > 1 && index + team.size < args.slab_count) {
                for (const std::byte *tile : tiles) {
                    prefetch_range(tile + (index + team.size) * kBytes, kBytes);
                }
            }
            add_slab(operand + index * (kSlabWords / 4), batch.count, slabs, sums);
            load_slabs(slabs, tiles, index + team.size, shape);
        }
    });
    const ValueForms &out = matmul.out;
    if (has_updates()) {
        add_updates(args, matmul, &team.matrix == &matmul.gate, block * kRows, 0, team.member,
                    team.size, sums);
    }

    auto *by_warp = reinterpret_cast<float *>(shared_memory);
    const uint32_t result_count = batch.count * kRows;
    BP_UNROLL
    for (int i = 0; i < Tiles * Octets * 4; ++i) {
        const int tile = i / 4 / Octets;
        const int octet = i / 4 % Octets;
        const uint32_t token = 8 * octet + 2 * quad_lane() + i % 2;
        const uint32_t row = tile * kTileRows + i % 4 / 2 * 8 + quad_index();
        if (token < batch.count) {
            by_warp[threadIdx.x / kWarpSize * result_count + token * kRows + row] =
                sums[tile][octet][i % 4];
        }
    }
    await_copies();
    __syncthreads();

    // A thread finishes four neighbouring rows together.
    for (uint32_t first = 4 * threadIdx.x; first < result_count; first += 4 * blockDim.x) {
        const uint32_t token =
            output_row(HasExperts ? args.routing.order : nullptr, batch, first / kRows);
        const uint32_t first_row = block * kRows + first % kRows;
        const auto row_of = [&](int i) { return min(first_row + i, out.width - 1); };
        float residuals[4];
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            residuals[i] = residual(matmul, token, row_of(i));
        }

        const float scale = args.scales ? scales[first / kRows] : 1;
        float results[4] = {};
        float gates[4] = {};
        const auto add_team = [&](const float *parts, float factor, float(&all)[4]) {
#pragma unroll 4
            for (uint32_t member = 0; member < team.size; ++member) {
                const float4 four =
                    *reinterpret_cast<const float4 *>(parts + member * result_count);
                all[0] += factor * four.x;
                all[1] += factor * four.y;
                all[2] += factor * four.z;
                all[3] += factor * four.w;
            }
        };
        add_team(by_warp + first, scale * ranges.main.scale, results);
        if (team.is_gated) {
            add_team(by_warp + team.size * result_count + first, scale * ranges.gate.scale, gates);
        }
        finish(matmul, [&](int i) { return batch.expert * out.width + row_of(i); }, results, gates);

        if (HasExperts || out.floats) {
            BP_UNROLL
            for (int i = 0; i < 4; ++i) {
                if (first_row + i < out.width) {
                    out.floats[size_t{token} * out.width + first_row + i] =
                        with_residual(matmul, results[i], residuals[i]);
                }
            }
        } else {
            const float output_scale = ranges.output_scale(args, matmul, token, scale);
            const float inverse = inverse_of_power(output_scale);
            reinterpret_cast<uint2 *>(
                out.operand)[operand_word(true, out.width / kSlabColumns, token, first_row) / 2] = {
                to_halves(results[0] * inverse, results[1] * inverse),
                to_halves(results[2] * inverse, results[3] * inverse)};
            if (first_row == 0) {
                out.scales[token] = output_scale;
            }
        }
    }
}

} // namespace

// Named for their rows and tokens. Two blocks of those for up to 16 tokens fit a multiprocessor, so
// that the next kernel's can wait there with its weights loaded.
#define BP_LINEAR_SMALL(name, tiles, octets, blocks, has_experts)                                  \
    BP_KERNEL(name, LinearArguments, kMaxSmallWarps *kWarpSize, blocks) {                          \
        linear_small<tiles, octets, has_experts>(args);                                            \
    }

BP_LINEAR_SMALL(linear_16x8, 1, 1, 2, false)
BP_LINEAR_SMALL(linear_32x8, 2, 1, 2, false)
BP_LINEAR_SMALL(linear_16x16, 1, 2, 2, false)
BP_LINEAR_SMALL(linear_32x32, 2, 4, 1, false)
BP_LINEAR_SMALL(experts_32x8, 2, 1, 2, true)

} // namespace backplane::cuda
