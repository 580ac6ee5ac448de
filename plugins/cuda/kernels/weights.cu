// Into the packed layout, at load; and out of it, for embeddings.
#include "formats.cuh"

namespace backplane::cuda {
namespace {

// Returns what a lane keeps to scale one group of 32 weights: 16 bits, or 32 for kAffine.
template <bp_type Type>
BP_DEVICE uint32_t own_scales(const formats::Block<Type> &block, int group) {
    constexpr formats::Scaling kScaling = formats::format_of(Type).scaling;
    if constexpr (kScaling == formats::Scaling::kHalf) {
        return block.scale;
    } else if constexpr (kScaling == formats::Scaling::kAffine) {
        return block.scale | uint32_t{block.offset} << 16;
    } else if constexpr (kScaling == formats::Scaling::kPower) {
        return __float_as_uint(ldexpf(1, block.exponent - 128)) >> 16;
    } else if constexpr (kScaling == formats::Scaling::kSuper) {
        constexpr int kParts = formats::format_of(Type).parts();
        const int second = kParts == 2 ? formats::factor_of<Type>(block, 2 * group + 1) : 0;
        return (formats::factor_of<Type>(block, kParts * group) + 128) | (second + 128) << 8;
    } else if constexpr (kScaling == formats::Scaling::kSuperAffine) {
        uint8_t factor;
        uint8_t minimum;
        bp_k_group(block.groups, group, &factor, &minimum);
        return factor | minimum << 8;
    } else {
        static_assert(kScaling == formats::Scaling::kSuperNibbles);
        return block.groups[2 * group] | block.groups[2 * group + 1] << 8;
    }
}

// The next two write one row of one lane. The tiles start out as zeros, which is what padding
// needs.

template <class Slab>
BP_DEVICE void pack_quantized(const RepackArguments &args, const std::byte *source_row,
                              uint32_t row, uint32_t column, std::byte *tile) {
    constexpr uint32_t kLength = formats::format_of(Slab::kType).length;
    const auto &block =
        reinterpret_cast<const formats::Block<Slab::kType> *>(source_row)[column / kLength];
    const int group = column % kLength / 32;
    uint32_t fours[8];
    BP_UNROLL
    for (int i = 0; i < 8; ++i) {
        fours[i] = formats::four_quants<Slab::kType>(block, 32 * group + 4 * i) ^
                   (Slab::kBits == 8 ? 0x80808080 : 0);
    }
    const auto quant = [&](int i) { return fours[i / 4] >> i % 4 * 8 & 0xff; };
    const uint32_t slab = column / kSlabColumns;
    const uint32_t lower = row % kTileRows / 8;
    const auto word = [&](int index) {
        const uint32_t lane = row % 8 * 4 + column / 32 % 4;
        return tile + slab * Slab::kSize.own + LaneWords<Slab::kWords>::offset(index, lane);
    };

    // This writes the words in which each quant has `count` of its bits, from `first` on.
    const auto pack_bits = [&](int first_word, int first, int count) {
        const int pairs = 16 / count;
        for (int index = 0; index < count; ++index) {
            uint32_t bits = 0;
            for (int i = 0; i < 2 * pairs; ++i) {
                const uint32_t field = quant(2 * pairs * index + i) >> first & ((1 << count) - 1);
                bits |= field << (Slab::kHasLevels ? i / 4 * 4 + i % 2 * 8 + i % 4 / 2 * 16
                                                   : i / 2 * count + i % 2 * 16);
            }
            *reinterpret_cast<uint32_t *>(word(first_word + lower * count + index)) = bits;
        }
    };
    pack_bits(0, 0, Slab::kLowBits);
    if constexpr (Slab::kTopBits != 0) {
        pack_bits(2 * Slab::kLowBits, Slab::kLowBits, Slab::kTopBits);
    }

    const uint32_t scales = own_scales<Slab::kType>(block, group);
    if constexpr (Slab::kScaling == formats::Scaling::kAffine) {
        *reinterpret_cast<uint32_t *>(word(Slab::kScaleWord + lower)) = scales;
    } else {
        reinterpret_cast<uint16_t *>(word(Slab::kScaleWord))[lower] = scales;
    }
    if constexpr (Slab::kSize.shared != 0) {
        std::byte *shared = tile + Slab::shared_offset(slab, args.columns / kSlabColumns, row % 8);
        if (group != 0) {
            return;
        }
        if constexpr (formats::format_of(Slab::kType).has_offset()) {
            reinterpret_cast<uint32_t *>(shared)[lower] =
                block.scale | uint32_t{block.minimum_scale} << 16;
        } else {
            reinterpret_cast<uint16_t *>(shared)[lower] = block.scale;
        }
    }
}

template <class Slab>
BP_DEVICE void pack_floats(const RepackArguments &args, const std::byte *source_row, uint32_t row,
                           uint32_t column, std::byte *tile) {
    constexpr uint32_t kRowHalves = Slab::kWords; // two rows of 16-bit pieces in kWords words
    const auto *source = reinterpret_cast<const uint16_t *>(source_row);
    const uint32_t first = column / 32 * kRowHalves;
    const uint32_t lane = row % 8 * 4 + column / 32 % 4;
    std::byte *slab = tile + column / kSlabColumns * Slab::kSize.own;
    for (uint32_t i = 0; i < kRowHalves && 2 * (first + i) < args.row_bytes; ++i) {
        const int word = (row % kTileRows / 8 * kRowHalves + i) / 2;
        reinterpret_cast<uint16_t *>(slab + LaneWords<Slab::kWords>::offset(word, lane))[i % 2] =
            source[first + i];
    }
}

// Whether a type's scales are f16. They are then only ever made smaller: the weights of such a type
// are whole multiples of the least f16, and so never too small for it.
template <class Slab>
constexpr bool kHasHalfScales = formats::format_of(Slab::kType).half_scales() != 0;

// Multiplies the two numbers of 16 bits, or the one of 32, by a power of two.
template <class Slab>
BP_DEVICE uint32_t scaled_word(uint32_t word, float factor) {
    if constexpr (kHasHalfScales<Slab>) {
        const float2 pair = __half22float2(as_half2(word));
        return to_halves(pair.x * factor, pair.y * factor);
    } else if constexpr (Slab::kType == BP_TYPE_F32) {
        return __float_as_uint(__uint_as_float(word) * factor);
    } else { // F16 comes here too, but its factor is 1 and it is left alone
        static_assert(Slab::kIsQuantized || Slab::kType == BP_TYPE_BF16 ||
                      Slab::kType == BP_TYPE_F16);
        const auto scaled = [&](uint32_t bits) {
            const float x = __uint_as_float(bits) * factor;
            // The scale of a block of zeros can be anything, and must stay finite as f16.
            return __float_as_uint(Slab::kIsQuantized ? fminf(x, kScaledBound) : x) & 0xffff0000;
        };
        return scaled(word << 16) >> 16 | scaled(word & 0xffff0000);
    }
}

} // namespace

// A thread for each 32 weights.
BP_KERNEL(repack, RepackArguments, kRowThreads, 1) {
    const uint32_t groups = divide_up(args.columns, 32);
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index / groups >= args.rows) {
        return;
    }
    const std::byte *source = args.source + size_t{index / groups} * args.row_bytes;
    const uint32_t matrix = (args.first_row + index / groups) / args.matrix_rows;
    const uint32_t row = (args.first_row + index / groups) % args.matrix_rows;
    const size_t tile_index = matrix * divide_up(args.matrix_rows, kTileRows) + row / kTileRows;
    std::byte *tile = args.tiles + tile_index * args.tile_bytes;
    with_slab_type(args.type, [&]<class Slab>(Slab) {
        if constexpr (Slab::kIsQuantized) {
            pack_quantized<Slab>(args, source, row, index % groups * 32, tile);
        } else {
            pack_floats<Slab>(args, source, row, index % groups * 32, tile);
        }
    });
}

// Grid: tiles, whose slabs the warps deal out. A row that is not finite does not count, so that it
// spoils no other.
BP_KERNEL(measure_rows, RangeArguments, kRowThreads, 1) {
    constexpr uint32_t kWarps = kRowThreads / kWarpSize;
    float squares[2] = {};
    with_slab_type(args.type, [&](auto slab) {
        for (uint32_t index = warp_index(); index < args.slab_count; index += kWarps) {
            slab.load(args.tiles + size_t{blockIdx.x} * args.tile_bytes, index, args.slab_count);
            BP_UNROLL
            for (int i = 0; i < 2 * kLanePairs; ++i) {
                const float2 weights = exact_pair(slab, i / kLanePairs, i % kLanePairs);
                squares[i / kLanePairs] += weights.x * weights.x + weights.y * weights.y;
            }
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
    with_slab_type(args.type, [&]<class Slab>(Slab) {
        const float fitting = Slab::kType == BP_TYPE_F16 ? 1 : scale_for(args.range->row_norm);
        const float scale = kHasHalfScales<Slab> ? fmaxf(fitting, 1) : fitting;
        if (blockIdx.x == 0 && threadIdx.x == 0) {
            args.range->scale = scale;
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
        constexpr SlabSize kSize = Slab::kSize;
        if (scale == 1) {
            return;
        }
        if constexpr (!Slab::kIsQuantized) {
            scale_words(0, args.slab_count * kSize.own);
        } else if constexpr (kSize.shared != 0) {
            scale_words(args.slab_count * kSize.own, args.slab_count / 2 * kSize.shared);
        } else {
            for (uint32_t slab = warp_index(); slab < args.slab_count;
                 slab += kRowThreads / kWarpSize) {
                for (int index = Slab::kScaleWord; index < Slab::kWords; ++index) {
                    scale_word(slab * kSize.own +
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
    const int32_t id = args.by_position ? args.step.positions[token] : args.step.tokens[token];
    const uint32_t row = id >= 0 ? id : args.step.choices[BP_PREVIOUS_CHOICE(id)];
    const uint32_t slab_index = blockIdx.y * (kRowThreads / kWarpSize) + warp_index();
    const uint32_t slab_count = divide_up(args.out.width, kSlabColumns);
    if (slab_index >= slab_count || quad_index() != row % 8) {
        return;
    }

    float *out = args.out.floats + size_t{token} * args.out.width;
    const float scale = args.table.range->scale;
    with_slab_type(args.table.type, [&](auto slab) {
        slab.load(args.table.tiles + size_t{row / kTileRows} * args.table.tile_bytes, slab_index,
                  slab_count);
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
