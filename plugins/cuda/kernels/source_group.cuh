// Reads quantized weights as a file has them.
#pragma once

#include "backplane/decode.h"
#include "common.cuh"

namespace backplane::cuda {

// 32 consecutive weights of a row in the file's layout, and what scales them.
class SourceGroup {
public:
    BP_DEVICE SourceGroup(bp_type type, const std::byte *row, uint32_t column)
        : type_(type), row_(row), column_(column) {}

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
        case BP_TYPE_IQ4_NL:
            return bp_small_quant(block<bp_block_iq4_nl>().nibbles, nullptr, i);
        case BP_TYPE_MXFP4:
            return bp_small_quant(block<bp_block_mxfp4>().nibbles, nullptr, i);
        case BP_TYPE_IQ4_XS:
            return bp_small_quant(block<bp_block_iq4_xs>().nibbles[column_ % 256 / 32], nullptr, i);
        case BP_TYPE_Q2_K:
            return bp_pair_quant(block<bp_block_q2_k>().pairs, nullptr, in_super_block);
        case BP_TYPE_Q3_K:
            return bp_pair_quant(block<bp_block_q3_k>().pairs, block<bp_block_q3_k>().third_bits,
                                 in_super_block);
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
        case BP_TYPE_IQ4_NL:
            return block<bp_block_iq4_nl>().scale;
        case BP_TYPE_MXFP4:
            return __float_as_uint(ldexpf(1, block<bp_block_mxfp4>().exponent - 128)) >> 16;
        case BP_TYPE_IQ4_XS:
            return signed_factors(bp_iq4_xs_factor(&block<bp_block_iq4_xs>(), group), 0);
        case BP_TYPE_Q2_K: {
            const uint8_t *groups = block<bp_block_q2_k>().groups + 2 * group;
            return groups[0] | groups[1] << 8;
        }
        case BP_TYPE_Q3_K:
            return signed_factors(bp_q3_k_factor(&block<bp_block_q3_k>(), 2 * group),
                                  bp_q3_k_factor(&block<bp_block_q3_k>(), 2 * group + 1));
        case BP_TYPE_Q6_K: {
            const int8_t *factors = block<bp_block_q6_k>().factors + 2 * group;
            return signed_factors(factors[0], factors[1]);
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
        case BP_TYPE_IQ4_XS:
            return block<bp_block_iq4_xs>().scale;
        case BP_TYPE_Q2_K:
            return both(block<bp_block_q2_k>().scale, block<bp_block_q2_k>().minimum_scale);
        case BP_TYPE_Q3_K:
            return block<bp_block_q3_k>().scale;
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

    static BP_DEVICE uint32_t signed_factors(int first, int second) {
        return (first + 128) | (second + 128) << 8;
    }

    bp_type type_;
    const std::byte *row_;
    uint32_t column_;
};

} // namespace backplane::cuda
