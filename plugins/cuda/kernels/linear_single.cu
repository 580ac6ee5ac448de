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
BP_DEVICE void add_slab(const uint4 *inputs, float input_scale, const Slab (&slabs)[Tiles],
                        float (&sums)[Tiles][2]) {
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
        float sum = 0;
        BP_UNROLL
        for (int run = 0; run < kLanePairs / Slab::kScaledPairs; ++run) {
            const auto [scale, offset] = slabs[tile].scaling(row, run * Slab::kScaledPairs);
            sum += scale * (unscaled[tile][2 * row + run] - corrections[run]);
            sum += offset * corrections[2 + run];
        }
        sums[tile][row] += input_scale * sum;
    }
}

// What a block knows of a RowInput besides its elements, which are gain * x in shared memory.
struct RowStatistics {
    float slab_scales[kMostRowSlabs];
    float2 squares[kMostSmallWarps]; // without the gain and with it
};

// Every block does this for itself, which is quicker than a kernel before them. Each slab has its
// own scale and the norm divides the sums, so the row is read once and nothing waits for a
// reduction.
BP_DEVICE_CALL void load_row(const RowInput &row, uint32_t slab_count, RowStatistics &statistics) {
    constexpr int kAtOnce = 2;
    const uint32_t warp = threadIdx.x / kWarpSize;
    const uint32_t warps = blockDim.x / kWarpSize;
    const uint32_t pair = lane_index() % 8 * 2;
    const uint32_t word = (pair / 4 * kWarpSize + lane_index() / 8) * 4 + pair % 4;
    float2 squares = {};
    for (uint32_t first = warp; first < slab_count; first += kAtOnce * warps) {
        float4 xs[kAtOnce];
        float4 gains[kAtOnce];
        BP_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
            const uint32_t at = min(first + i * warps, slab_count - 1) * kWarpSize + lane_index();
            xs[i] = reinterpret_cast<const float4 *>(row.floats)[at];
            gains[i] = row.gain ? __ldg(reinterpret_cast<const float4 *>(row.gain) + at)
                                : float4{1, 1, 1, 1};
        }
        BP_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
            const uint32_t slab = first + i * warps;
            if (slab >= slab_count) {
                break;
            }
            const float4 x = xs[i];
            const float4 y = {x.x * gains[i].x, x.y * gains[i].y, x.z * gains[i].z,
                              x.w * gains[i].w};
            squares.x += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
            squares.y += y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w;
            const float scale = scale_for(
                warp_highest(fmaxf(fmaxf(fabsf(y.x), fabsf(y.y)), fmaxf(fabsf(y.z), fabsf(y.w)))));
            const float inverse = inverse_of_power(scale);
            reinterpret_cast<uint2 *>(shared_memory)[2 * Inputs::shared_place(slab) + word / 2] = {
                to_halves(y.x * inverse, y.y * inverse), to_halves(y.z * inverse, y.w * inverse)};
            if (lane_index() == 0) {
                statistics.slab_scales[slab] = scale;
            }
        }
    }
    __syncthreads();
    squares = reduce_lanes(squares, Sum{});
    if (lane_index() == 0) {
        statistics.squares[warp] = squares;
    }
}

// Grid: blocks of rows. Shared memory: for a RowInput, the inputs as f16.
template <int Tiles>
BP_DEVICE void linear_single(const LinearArguments &args) {
    constexpr uint32_t kRows = Tiles * kTileRows;
    release_next_kernel();
    const bool has_row = args.row.floats != nullptr;
    for (uint32_t i = 32 * threadIdx.x; args.row.gain && i < args.slab_count * kSlabColumns;
         i += 32 * blockDim.x) {
        prefetch_near(args.row.gain + i);
    }
    const Inputs inputs{has_row ? reinterpret_cast<const uint4 *>(shared_memory)
                                : reinterpret_cast<const uint4 *>(args.operand),
                        has_row};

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

    __shared__ Ranges ranges;
    __shared__ RowStatistics statistics;
    __shared__ float operand_scale;
    __shared__ float residuals[kRows];
    ranges.start_loading(product);

    float sums[Tiles][2] = {};
    constexpr bool kFloatsSkipL1 = true;
    with_slab_type<kFloatsSkipL1>(team.matrix.type, [&]<class Slab>(Slab) {
        Slab slabs[Tiles];
        load_slabs(slabs, tiles, team.member, args.slab_count);
        await_previous_kernel();
        if (finishes && product.residual) {
            start_copy(residuals + threadIdx.x, product.residual + row);
        }
        if (args.scales && threadIdx.x == 0) {
            start_copy(&operand_scale, args.scales);
        }
        if (has_row) {
            load_row(args.row, args.slab_count, statistics);
        }
        for (uint32_t index = team.member; index < args.slab_count; index += team.size) {
            add_slab(inputs.of_lane(index), has_row ? statistics.slab_scales[index] : 1, slabs,
                     sums);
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
    await_copies();
    __syncthreads();
    if (threadIdx.x >= kWarpSize) {
        return;
    }

    float scale = args.scales ? operand_scale : 1;
    float input_norm = scale * kScaledBound;
    if (has_row) {
        const uint32_t warp = threadIdx.x % kMostSmallWarps;
        const float2 squares = reduce_lanes<kMostSmallWarps>(
            warp < blockDim.x / kWarpSize ? statistics.squares[warp] : float2{}, Sum{});
        const float mean = __fdividef(squares.x, args.slab_count * kSlabColumns);
        scale = args.row.gain ? rsqrtf(mean + args.row.epsilon) : 1;
        input_norm = scale * root(squares.y);
    }
    if (finishes) {
        const auto [sum, gate] = team.sums(by_warp[0] + threadIdx.x, kRows);
        const float result = finish(product, row, sum * (scale * ranges.main.scale),
                                    gate * (scale * ranges.gate.scale));
        write(product.out, 0, row, result + (product.residual ? residuals[threadIdx.x] : 0),
              ranges.output_scale(product, input_norm));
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
