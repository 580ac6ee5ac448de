// Into the packed layout, at load; and out of it, for embeddings.
#include "backplane/decode.h"
#include "formats.cuh"

namespace backplane::cuda {
namespace {

// 32 consecutive weights of a row in the file's layout, and what scales them.
class SourceGroup {
public:
    BP_DEVICE SourceGroup(const RepackArguments &args, uint32_t row, uint32_t column)
        : type_(args.type), row_(args.source + size_t{row} * args.row_bytes), column_(column) {}

    BP_DEVICE uint32_t quant(int i) const {
        const int in_super_block = column_ % 256 + i;
        switch (type_) {
        case BP_TYPE_Q4_0:
            return bp_small_quant(block<bp_block_q4_0>().nibbles, nullptr, i);
        case BP_TYPE_Q4_1:
            return bp_small_quant(block<bp_block_q4_1>().nibbles, nullptr, i);
        case BP_TYPE_Q5_0:
            return bp_small_quant(block<bp_block_q5_0>().nibbles, block<bp_block_q5_0>().fifth_bits,
                                  i);
        case BP_TYPE_Q5_1:
            return bp_small_quant(block<bp_block_q5_1>().nibbles, block<bp_block_q5_1>().fifth_bits,
                                  i);
        case BP_TYPE_Q8_0:
            return block<bp_block_q8_0>().quants[i] + 128;
        case BP_TYPE_Q4_K:
            return bp_k_quant(block<bp_block_q4_k>().nibbles, nullptr, in_super_block);
        case BP_TYPE_Q5_K:
            return bp_k_quant(block<bp_block_q5_k>().nibbles, block<bp_block_q5_k>().fifth_bits,
                              in_super_block);
        default:
            return bp_q6_k_quant(&block<bp_block_q6_k>(), in_super_block);
        }
    }

    // What the lane keeps for this row: 16 bits, or 32 for the types with an offset.
    BP_DEVICE uint32_t own_scales() const {
        const int group = column_ % 256 / 32;
        switch (type_) {
        case BP_TYPE_Q4_0:
            return block<bp_block_q4_0>().scale;
        case BP_TYPE_Q4_1:
            return both(block<bp_block_q4_1>().scale, block<bp_block_q4_1>().offset);
        case BP_TYPE_Q5_0:
            return block<bp_block_q5_0>().scale;
        case BP_TYPE_Q5_1:
            return both(block<bp_block_q5_1>().scale, block<bp_block_q5_1>().offset);
        case BP_TYPE_Q8_0:
            return block<bp_block_q8_0>().scale;
        case BP_TYPE_Q6_K: {
            const int8_t *factors = block<bp_block_q6_k>().factors + 2 * group;
            return (factors[0] + 128) | (factors[1] + 128) << 8;
        }
        default: {
            uint8_t factor;
            uint8_t minimum;
            bp_k_group(type_ == BP_TYPE_Q4_K ? block<bp_block_q4_k>().groups
                                             : block<bp_block_q5_k>().groups,
                       group, &factor, &minimum);
            return factor | minimum << 8;
        }
        }
    }

    BP_DEVICE uint32_t shared_scales() const {
        switch (type_) {
        case BP_TYPE_Q4_K:
            return both(block<bp_block_q4_k>().scale, block<bp_block_q4_k>().minimum_scale);
        case BP_TYPE_Q5_K:
            return both(block<bp_block_q5_k>().scale, block<bp_block_q5_k>().minimum_scale);
        default:
            return block<bp_block_q6_k>().scale;
        }
    }

private:
    template <class Block>
    BP_DEVICE const Block &block() const {
        return reinterpret_cast<const Block *>(row_)[column_ / (sizeof(Block) > 64 ? 256 : 32)];
    }

    static BP_DEVICE uint32_t both(uint32_t low, uint32_t high) { return low | high << 16; }

    bp_type type_;
    const std::byte *row_;
    uint32_t column_;
};

// Both write one row of one lane. The tiles start out as zeros, which is what padding needs.

template <class Slab>
BP_DEVICE void pack_quantized(const RepackArguments &args, uint32_t row, uint32_t column,
                              std::byte *tile) {
    const SourceGroup source(args, row, column);
    const uint32_t slab = column / kSlabColumns;
    const uint32_t lower = row % kTileRows / 8;
    const auto word = [&](int index) {
        const uint32_t lane = row % 8 * 4 + column / 32 % 4;
        return tile + slab * Slab::kSize.own + LaneWords<Slab::kWords>::offset(index, lane);
    };

    // Words in which each quant has `count` of its bits, from `first` on.
    const auto pack_bits = [&](int first_word, int first, int count) {
        const int pairs = 16 / count;
        for (int index = 0; index < count; ++index) {
            uint32_t bits = 0;
            for (int i = 0; i < 2 * pairs; ++i) {
                const uint32_t field =
                    source.quant(2 * pairs * index + i) >> first & ((1 << count) - 1);
                bits |= field << (i / 2 * count + i % 2 * 16);
            }
            *reinterpret_cast<uint32_t *>(word(first_word + lower * count + index)) = bits;
        }
    };
    pack_bits(0, 0, Slab::kBits == 8 ? 8 : 4);
    if constexpr (Slab::kBits == 5 || Slab::kBits == 6) {
        pack_bits(8, 4, Slab::kBits - 4);
    }

    if constexpr (Slab::kWords - Slab::kScaleWord == 2) {
        *reinterpret_cast<uint32_t *>(word(Slab::kScaleWord + lower)) = source.own_scales();
    } else {
        reinterpret_cast<uint16_t *>(word(Slab::kScaleWord))[lower] = source.own_scales();
    }
    if (Slab::kSize.shared != 0 && column % 256 == 0) {
        std::byte *shared = tile + Slab::shared_offset(slab, args.columns / kSlabColumns, row % 8);
        if constexpr (Slab::kSize.shared == 64) {
            reinterpret_cast<uint32_t *>(shared)[lower] = source.shared_scales();
        } else {
            reinterpret_cast<uint16_t *>(shared)[lower] = source.shared_scales();
        }
    }
}

template <class Slab>
BP_DEVICE void pack_floats(const RepackArguments &args, uint32_t row, uint32_t column,
                           std::byte *tile) {
    constexpr uint32_t kRowHalves = Slab::kWords; // two rows of 16-bit pieces in kWords words
    const auto *source =
        reinterpret_cast<const uint16_t *>(args.source + size_t{row} * args.row_bytes);
    const uint32_t first = column / 32 * kRowHalves;
    const uint32_t lane = row % 8 * 4 + column / 32 % 4;
    std::byte *slab = tile + column / kSlabColumns * Slab::kSize.own;
    for (uint32_t i = 0; i < kRowHalves && 2 * (first + i) < args.row_bytes; ++i) {
        const int word = (row % kTileRows / 8 * kRowHalves + i) / 2;
        reinterpret_cast<uint16_t *>(slab + LaneWords<Slab::kWords>::offset(word, lane))[i % 2] =
            source[first + i];
    }
}

} // namespace

// A thread for each 32 weights.
BP_KERNEL(kRowThreads, 1) repack(const __grid_constant__ RepackArguments args) {
    const uint32_t groups = divide_up(args.columns, 32);
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    const uint32_t row = index / groups;
    if (row >= args.rows) {
        return;
    }
    std::byte *tile = args.tiles + size_t{row / kTileRows} * args.tile_bytes;
    with_slab_type(args.type, [&]<class Slab>(Slab) {
        if constexpr (Slab::kIsQuantized) {
            pack_quantized<Slab>(args, row, index % groups * 32, tile);
        } else {
            pack_floats<Slab>(args, row, index % groups * 32, tile);
        }
    });
}

// Grid: tokens, and slabs a warp each. The warp loads the slab, and one quad has the row.
BP_KERNEL(kRowThreads, 1) embed(const __grid_constant__ EmbedArguments args) {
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
    with_slab_type(args.table.type, [&](auto slab) {
        slab.load(args.table.tiles + size_t{row / kTileRows} * args.table.tile_bytes, slab_index,
                  slab_count);
        BP_UNROLL
        for (int pair = 0; pair < kLanePairs; ++pair) {
            const float2 weights =
                row % kTileRows < 8 ? exact_pair(slab, 0, pair) : exact_pair(slab, 1, pair);
            const uint32_t column = slab_index * kSlabColumns + quad_lane() * 32 + 2 * pair;
            if (column < args.out.width) {
                out[column] = weights.x;
            }
            if (column + 1 < args.out.width) {
                out[column + 1] = weights.y;
            }
        }
    });
}

} // namespace backplane::cuda
