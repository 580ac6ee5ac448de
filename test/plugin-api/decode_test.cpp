// Checks decode.h and the table of formats against gguf, NumPy and torch, whose results
// record_decoded_blocks.py wrote down.
#include <cmath>
#include <iterator>
#include <set>
#include <sstream>
#include <vector>

#include "backplane/codebooks.hpp"
#include "backplane/decode.h"
#include "backplane/formats.hpp"
#include "test_files.hpp"
#include "testing.hpp"

namespace {

using namespace backplane::formats;

// Computes weight i of a block from the table's facts and the kit's readers, as the kernels do.
template <bp_type Type>
    requires(format_of(Type).family == Family::kCodebook)
float weight_by_table(const Block<Type> &block, int i) {
    const bp_octet octet = bp_read_octet(Type, &block, i / 8);
    const uint32_t quants = eight_quants<Type>(octet, Codebook<Type>::kEntries);
    const int level = format_of(Type).levels.at(quants >> (i % 4 * 8 + i % 8 / 4 * 4) & 15);
    return bp_f16_to_f32(bp_codebook_scale(Type, &block)) * (2 * octet.factor + 1) * level /
           codebook_format_of(Type).divisor;
}

template <bp_type Type>
    requires(format_of(Type).family != Family::kCodebook)
float weight_by_table(const Block<Type> &block, int i) {
    constexpr Format format = format_of(Type);
    const int quant =
        (four_quants<Type>(block, i / 4 * 4) >> i % 4 * 8 & 0xff) ^ (format.bits == 8 ? 0x80 : 0);
    const float x =
        format.family == Family::kLevels ? format.levels.at(quant) : quant - format.zero;
    const int group = i / format.group;
    if constexpr (format.scaling == Scaling::kPower) {
        return std::ldexp(x, block.exponent - 128);
    } else if constexpr (format.scaling == Scaling::kSingle) {
        return block.scale * bp_e4m3_to_f32(quant ^ 0x80);
    } else if constexpr (format.scaling == Scaling::kTiny) {
        return bp_nvfp4_step(block.factors[group]) * x;
    } else if constexpr (format.scaling == Scaling::kSingleTiny) {
        return block.scale * bp_nvfp4_step(block.factors[group]) * x;
    } else if constexpr (format.scaling == Scaling::kZeroPoint) {
        return bp_f16_to_f32(block.scale) * (x - bp_f16_to_f32(block.zero_point));
    } else if constexpr (format.scaling == Scaling::kHalf) {
        return bp_f16_to_f32(block.scale) * x;
    } else if constexpr (format.scaling == Scaling::kAffine) {
        return bp_f16_to_f32(block.scale) * x + bp_f16_to_f32(block.offset);
    } else if constexpr (format.scaling == Scaling::kSuper) {
        return bp_f16_to_f32(block.scale) * factor_of<Type>(block, group) * x;
    } else {
        uint8_t factor = block.groups[group] & 15;
        uint8_t minimum = block.groups[group] >> 4;
        if constexpr (format.scaling == Scaling::kSuperAffine) {
            bp_k_group(block.groups, group, &factor, &minimum);
        }
        return bp_f16_to_f32(block.scale) * factor * x -
               bp_f16_to_f32(block.minimum_scale) * minimum;
    }
}

template <bp_type Type>
std::vector<float> weights_by_table(const std::vector<uint8_t> &bytes) {
    std::vector<float> weights;
    Block<Type> block;
    for (size_t at = 0; at < bytes.size(); at += sizeof block) {
        std::memcpy(&block, &bytes[at], sizeof block);
        for (uint32_t i = 0; i < format_of(Type).length; ++i) {
            weights.push_back(weight_by_table<Type>(block, i));
        }
    }
    return weights;
}

} // namespace

TEST_CASE("every weight type decodes as other programs decode it") {
    std::set<bp_type> recorded;
    std::istringstream lines(backplane::test::read_file(DECODED_BLOCKS));
    for (std::string line; std::getline(lines, line);) {
        std::istringstream fields(line);
        std::string name;
        bp_type type = 0;
        size_t byte_count = 0;
        fields >> name >> type >> byte_count;
        INFO(name);

        std::vector<uint8_t> blocks(byte_count);
        for (uint8_t &byte : blocks) {
            unsigned number = 0;
            fields >> number;
            byte = number;
        }
        const std::vector<float> expected(std::istream_iterator<float>(fields), {});
        REQUIRE(bp_row_bytes(type, expected.size()) == byte_count);

        std::vector<float> weights(expected.size());
        CHECK(bp_decode(type, blocks.data(), weights.size(), weights.data()));
        CHECK(weights == expected);
        with_type(type, [&]<bp_type Type>() {
            if constexpr (is_quantized(Type)) {
                CHECK(weights_by_table<Type>(blocks) == expected);
            }
        });
        recorded.insert(type);
    }

    for (bp_type type = 0; type < 2000; ++type) {
        INFO("type " << type);
        CHECK(recorded.contains(type) == (bp_traits(type).name != nullptr));
        CHECK(recorded.contains(type) == backplane::formats::is_known(type));
    }
}

TEST_CASE("rounding to an 8-bit float gives the nearest one, and the even one of two") {
    for (bp_e4m3 low = 0; low < 0x7e; ++low) {
        CAPTURE(low);
        const float middle = (bp_e4m3_to_f32(low) + bp_e4m3_to_f32(low + 1)) / 2;
        CHECK(bp_f32_to_e4m3(-bp_e4m3_to_f32(low)) == (low | 0x80));
        CHECK(bp_f32_to_e4m3(std::nextafter(middle, 0.0F)) == low);
        CHECK(bp_f32_to_e4m3(middle) == low + low % 2);
        CHECK(bp_f32_to_e4m3(std::nextafter(middle, 500.0F)) == low + 1);
    }
    CHECK(bp_e4m3_to_f32(bp_f32_to_e4m3(1e9F)) == 448);
}
