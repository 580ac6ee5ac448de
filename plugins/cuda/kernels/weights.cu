// Into the packed layout, at load; out of it, for embeddings; and the small
// copies of a step.
#include "strip_reading.cuh"

namespace backplane::cuda {
namespace {

BP_DEVICE std::byte *repacked_tile(const RepackArguments &args, uint32_t matrix, uint32_t row) {
    const size_t index = matrix * divide_up(args.matrix_rows, kTileRows) + row / kTileRows;
    return args.tiles + index * args.tile_bytes;
}

// Whether a type's scales are f16. They are then only ever made smaller: the weights of such a type
// are whole multiples of the least f16, and so never too small for it.
template <class Slab>
constexpr bool kHasHalfScales = formats::format_of(Slab::kType).half_scales() != 0;

// What the slabs of a codebook leave out of their weights.
template <class Slab>
constexpr float kDivisor = formats::codebook_format_of(Slab::kType).divisor;

// Multiplies the scales or the weights that a word holds by a power of two.
template <class Slab>
BP_DEVICE uint32_t scaled_word(uint32_t word, float factor) {
    if constexpr (kHasHalfScales<Slab>) {
        const float2 pair = __half22float2(as_half2(word));
        constexpr bool kHasZeroPoint =
            formats::format_of(Slab::kType).scaling == formats::Scaling::kZeroPoint;
        return to_halves(pair.x * factor, kHasZeroPoint ? pair.y : pair.y * factor);
    } else if constexpr (Slab::kType == BP_TYPE_F32 ||
                         formats::format_of(Slab::kType).has_single_scale()) {
        return __float_as_uint(__uint_as_float(word) * factor);
    } else { // F16 comes here too, but its factor is 1 and it is left alone
        static_assert(Slab::kIsQuantized || Slab::kType == BP_TYPE_BF16 ||
                      Slab::kType == BP_TYPE_F16);
        const auto scaled = [&](uint32_t bits) {
            const float x = __uint_as_float(bits) * factor;
            return __float_as_uint(Slab::kIsQuantized ? finite_scale(x) : x) & 0xffff0000;
        };
        return scaled(word << 16) >> 16 | scaled(word & 0xffff0000);
    }
}

} // namespace

// A thread for each 32 weights.
BP_KERNEL(repack, RepackArguments, kRowThreads, 1) {
    const uint32_t groups = divide_up(args.columns, 32);
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index / groups >= args.matrices * args.matrix_rows) {
        return;
    }
    const std::byte *source = args.source + size_t{index / groups} * args.row_bytes;
    const uint32_t row = index / groups % args.matrix_rows;
    std::byte *tile = repacked_tile(args, index / groups / args.matrix_rows, row);
    switch (args.type) {
#define BP_ROW(TYPE, ...)                                                                          \
    case BP_TYPE_##TYPE:                                                                           \
        return pack<BP_TYPE_##TYPE>(args, source, row, index % groups * 32, tile);
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    }
}

// The same from strips. A warp has the 32 rows of a strip, which lie side by side.
BP_KERNEL(repack_strips, RepackArguments, kRowThreads, 1) {
    const uint32_t groups = args.columns / 32;
    const uint32_t matrix_strips = divide_up(args.matrix_rows, strips::kStripRows);
    const uint32_t index = (blockIdx.x * blockDim.x + threadIdx.x) / strips::kStripRows;
    const uint32_t strip = index / groups;
    const uint32_t row =
        strip % matrix_strips * strips::kStripRows + threadIdx.x % strips::kStripRows;
    if (strip >= args.matrices * matrix_strips || row >= args.matrix_rows) {
        return;
    }
    std::byte *tile = repacked_tile(args, strip / matrix_strips, row);
    switch (args.type) {
#define BP_ROW(TYPE, ...)                                                                          \
    case BP_TYPE_##TYPE:                                                                           \
        return pack_strip<BP_TYPE_##TYPE>(args, strip, row, index % groups * 32, tile);
        BP_FORMATS(BP_ROW)
#undef BP_ROW
    }
}

// Grid: words of the longest copy, and copies.
BP_KERNEL(carry, CarryArguments, kRowThreads, 1) {
    const CarryArguments::Copy &copy = args.copies[blockIdx.y];
    if (const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x; index < copy.words) {
        copy.to[index] = copy.from[index];
    }
}

// Grid: tiles, whose slabs the warps deal out. A row that is not finite does not count, so that it
// spoils no other.
BP_KERNEL(measure_rows, RangeArguments, kRowThreads, 1) {
    constexpr uint32_t kWarps = kRowThreads / kWarpSize;
    float squares[2] = {};
    with_slab_type(args.layout, [&]<class Slab>(Slab slab) {
        for (uint32_t index = warp_index(); index < args.shape.slab_count; index += kWarps) {
            slab.load(args.tiles + size_t{blockIdx.x} * args.tile_bytes, index, args.shape);
            BP_UNROLL
            for (int i = 0; i < 2 * kLanePairs; ++i) {
                const float2 weights = exact_pair(slab, i / kLanePairs, i % kLanePairs);
                squares[i / kLanePairs] += weights.x * weights.x + weights.y * weights.y;
            }
        }
        for (float &sum : squares) {
            sum /= kDivisor<Slab> * kDivisor<Slab>;
        }
    });

    __shared__ float by_warp[kWarps][kTileRows];
    for (int row = 0; row < 2; ++row) {
        const float sum = reduce_lanes<4>(squares[row], Sum{});
        if (quad_lane() == 0) {
            by_warp[threadIdx.x / kWarpSize][8 * row + quad_index()] = sum;
        }
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
        float sum = 0;
        for (const float(&by_row)[kTileRows] : by_warp) {
            sum += by_row[threadIdx.x % kTileRows];
        }
        const float norm = warp_highest(sum < INFINITY ? root(sum) : 0);
        if (threadIdx.x == 0) {
            atomicMax(reinterpret_cast<uint32_t *>(&args.range->row_norm), __float_as_uint(norm));
        }
    }
}

// Grid: tiles. It divides the weights by MatrixRange::scale, which it chooses.
BP_KERNEL(scale_rows, RangeArguments, kRowThreads, 1) {
    with_slab_type(args.layout, [&]<class Slab>(Slab) {
        // The least FP8 number is 2^-9, so its scale may be that much larger than any weight.
        constexpr float kHeadroom = std::is_same_v<Slab, Fp8Slab> ? 512 : kDivisor<Slab>;
        const float fitting =
            Slab::kType == BP_TYPE_F16 ? 1 : scale_for(kHeadroom * args.range->row_norm);
        const float scale = kHasHalfScales<Slab> ? fmaxf(fitting, 1) : fitting;
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            args.range->scale = scale / kDivisor<Slab>;
        }
        std::byte *tile = args.tiles + size_t{blockIdx.x} * args.tile_bytes;
        const auto scale_word = [&](uint32_t offset) {
            auto &word = *reinterpret_cast<uint32_t *>(tile + offset);
            word = scaled_word<Slab>(word, inverse_of_power(scale));
        };
        const auto scale_words = [&](uint32_t first_byte, uint32_t bytes) {
            for (uint32_t offset = 4 * threadIdx.x; offset < bytes; offset += 4 * kRowThreads) {
                scale_word(first_byte + offset);
            }
        };
        constexpr bool kHasBlockScales = block_scale_bytes(Slab::kType) != 0;
        const uint32_t all_slabs = args.shape.slab_count * kSlabBytes<Slab::kType>;
        if (scale == 1) {
            return;
        }
        if constexpr (kHasBlockScales) {
            scale_words(all_slabs, args.tile_bytes - all_slabs);
        } else if constexpr (!Slab::kIsQuantized) {
            scale_words(0, all_slabs);
        } else {
            for (uint32_t slab = warp_index(); slab < args.shape.slab_count;
                 slab += kRowThreads / kWarpSize) {
                for (int index = Slab::kScaleWord; index < Slab::kWords; ++index) {
                    scale_word(slab * kSlabBytes<Slab::kType> +
                               LaneWords<Slab::kWords>::offset(index, lane_index()));
                }
            }
        }
    });
}

// Grid: tokens, and slabs a warp each. The warp loads the slab, and one quad has the row.
BP_KERNEL(embed, EmbedArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t token = blockIdx.x;
    const int32_t id = args.given_rows    ? static_cast<int32_t>(args.given_rows[token])
                       : args.by_position ? args.step.positions[token]
                                          : args.step.tokens[token];
    const uint32_t row = id >= 0 ? id : args.step.choices[BP_PREVIOUS_CHOICE(id)];
    const uint32_t slab_index = blockIdx.y * (kRowThreads / kWarpSize) + warp_index();
    const uint32_t slab_count = divide_up(args.out.width, kSlabColumns);
    if (slab_index >= slab_count || quad_index() != row % 8) {
        return;
    }

    float *out = args.out.floats + size_t{token} * args.out.width;
    const float scale = args.table.range->scale;
    with_slab_type(args.table.layout, [&](auto slab) {
        slab.load(args.table.tiles + size_t{row / kTileRows} * args.table.tile_bytes, slab_index,
                  {slab_count, args.table.scale_shift});
        BP_UNROLL
        for (int pair = 0; pair < kLanePairs; ++pair) {
            const float2 weights =
                row % kTileRows < 8 ? exact_pair(slab, 0, pair) : exact_pair(slab, 1, pair);
            const uint32_t column = slab_index * kSlabColumns + quad_lane() * 32 + 2 * pair;
            if (column < args.out.width) {
                out[column] = weights.x * scale;
            }
            if (column + 1 < args.out.width) {
                out[column + 1] = weights.y * scale;
            }
        }
    });
}

} // namespace backplane::cuda
