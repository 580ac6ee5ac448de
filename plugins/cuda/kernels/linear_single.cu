// Products with one token. Blocks and warps share the work as in linear_small.cu.
//
// One token needs only one of the right operand's eight columns. Here each run of weights that
// share a scale gets a column of its own, which is zero elsewhere and is summed in the lane that
// has the scale. So quants are multiplied as they come, and the few sums are scaled instead.
#include "product.cuh"

namespace backplane::cuda {
namespace {

// The inputs, in global or in shared memory. Both have the pairs of a slab as a small operand does,
// but in shared memory eight slabs stand where that has eight tokens.
struct Inputs {
    const uint4 *first;
    bool are_shared;

    static BP_DEVICE uint32_t shared_place(uint32_t slab) {
        return slab / 8 * (kOctetWords / 4) + slab % 8 * 4;
    }

    // The first four of a lane's pairs. The next are kWarpSize further.
    BP_DEVICE const uint4 *of_lane(uint32_t slab) const {
        return first + (are_shared ? shared_place(slab) : slab * (kSlabWords / 4)) + quad_lane();
    }
};

// `sums` has a lane's part of its upper and lower row.
template <class Slab, int Tiles>
BP_DEVICE void add_slab(const uint4 *inputs, const Slab (&slabs)[Tiles], float (&sums)[Tiles][2]) {
    // Zero in all lanes but those of one column, which is the first or second of their quad's sums.
    uint4 right[kLanePairs / 4];
    BP_UNROLL
    for (int pair = 0; pair < kLanePairs; pair += 4) {
        const bool is_own = quad_index() == 2 * quad_lane() + pair / Slab::kScaledPairs;
        right[pair / 4] = is_own ? inputs[pair / 4 * kWarpSize] : uint4{};
    }

    float unscaled[Tiles][4] = {};
    float corrections[4] = {}; // upper row: what the excess adds; lower row: the inputs' sum
    BP_UNROLL
    for (int pair = 0; pair < kLanePairs; pair += 2) {
        const uint32_t first = pair % 4 == 0 ? right[pair / 4].x : right[pair / 4].z;
        const uint32_t second = pair % 4 == 0 ? right[pair / 4].y : right[pair / 4].w;
        if constexpr (Slab::kIsQuantized) {
            const uint32_t ones = to_halves(1, 1);
            multiply_add(corrections,
                         {as_word(Slab::excess(pair)), ones, as_word(Slab::excess(pair + 1)), ones},
                         first, second);
        }
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            multiply_add(unscaled[tile], unscaled_fragment(slabs[tile], pair / 2), first, second);
        }
    }

    BP_UNROLL
    for (int i = 0; i < Tiles * 2; ++i) {
        const int tile = i / 2;
        const int row = i % 2;
        BP_UNROLL
        for (int run = 0; run < kLanePairs / Slab::kScaledPairs; ++run) {
            const auto [scale, offset] = slabs[tile].scaling(row, run * Slab::kScaledPairs);
            sums[tile][row] += scale * (unscaled[tile][2 * row + run] - corrections[run]);
            sums[tile][row] += offset * corrections[2 + run];
        }
    }
}

// Every block does this for itself, which is quicker than a kernel before them.
BP_DEVICE_CALL void normalize_inputs(const RowNorm &norm) {
    const auto *in = reinterpret_cast<const float4 *>(norm.in);
    const auto *gains = reinterpret_cast<const float4 *>(norm.gain);
    const uint32_t count = norm.width / 4;
    for (uint32_t i = 8 * threadIdx.x; i < count; i += 8 * blockDim.x) {
        prefetch_near(gains + i);
    }
    float squares = 0;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
        const float4 x = in[i];
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    const float inverse = rsqrtf(reduce_block(squares, Sum{}) / norm.width + norm.epsilon);

    const auto normalized = [&](float x, float gain) { return clamp_to_half(x * inverse * gain); };
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
        const float4 x = in[i];
        const float4 gain = __ldg(gains + i);
        const uint32_t slab = i / 32;
        const uint32_t lane = i / 8 % 4;
        const uint32_t pair = i % 8 * 2;
        const uint32_t word =
            (Inputs::shared_place(slab) + pair / 4 * kWarpSize + lane) * 4 + pair % 4;
        reinterpret_cast<uint2 *>(shared_memory)[word / 2] = {
            to_halves(normalized(x.x, gain.x), normalized(x.y, gain.y)),
            to_halves(normalized(x.z, gain.z), normalized(x.w, gain.w))};
    }
    __syncthreads();
}

// Grid: blocks of rows. Shared memory: with a norm, the inputs as f16.
template <int Tiles>
BP_DEVICE void linear_single(const LinearArguments &args) {
    constexpr uint32_t kRows = Tiles * kTileRows;
    release_next_kernel();
    if (args.norm.in && blockIdx.x == 0 && threadIdx.x < kWarpSize) {
        prefetch_range(args.norm.gain, sizeof(float) * args.norm.width);
    }

    const Inputs inputs{args.norm.in ? reinterpret_cast<const uint4 *>(shared_memory)
                                     : reinterpret_cast<const uint4 *>(args.operand),
                        args.norm.in != nullptr};

    uint32_t block = blockIdx.x;
    const Product &product = find_product(args, block);
    const Team team(product);
    const std::byte *tiles[Tiles];
    BP_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
        tiles[tile] = tile_at(team.matrix, product.out.width, 0, block * Tiles + tile);
    }
    const uint32_t row = block * kRows + threadIdx.x;
    const bool finishes = threadIdx.x < kRows && row < product.out.width;

    float sums[Tiles][2] = {};
    constexpr bool kFloatsSkipL1 = true;
    with_slab_type<kFloatsSkipL1>(team.matrix.type, [&]<class Slab>(Slab) {
        Slab slabs[Tiles];
        load_slabs(slabs, tiles, team.member, args.slab_count);
        await_previous_kernel();
        if (args.norm.in) {
            normalize_inputs(args.norm);
        }
        if (finishes && product.residual) {
            prefetch_near(product.residual + row); // since no register is free to hold it
        }
        for (uint32_t index = team.member; index < args.slab_count; index += team.size) {
            add_slab(inputs.of_lane(index), slabs, sums);
            load_slabs(slabs, tiles, index + team.size, args.slab_count);
        }
    });

    __shared__ float by_warp[kMostSmallWarps][kRows];
    BP_UNROLL
    for (int i = 0; i < Tiles * 2; ++i) {
        const float sum = reduce_lanes<4>(sums[i / 2][i % 2], Sum{});
        if (quad_lane() == 0) {
            by_warp[threadIdx.x / kWarpSize][8 * i + quad_index()] = sum;
        }
    }
    __syncthreads();
    if (finishes) {
        const float before = residual(product, 0, row);
        const auto [sum, gate] = team.sums(by_warp[0] + threadIdx.x, kRows);
        write(product.out, 0, row, before + finish(product, row, sum, gate));
    }
}

} // namespace

// Named for their rows and tokens.
BP_KERNEL(linear_16x1, LinearArguments, kMostSmallWarps *kWarpSize, 2) {
    linear_single<1>(args);
}
BP_KERNEL(linear_32x1, LinearArguments, kMostSmallWarps *kWarpSize, 2) {
    linear_single<2>(args);
}

} // namespace backplane::cuda
