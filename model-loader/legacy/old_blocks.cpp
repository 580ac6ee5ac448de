#include "old_blocks.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "backplane/decode.h"
#include "tensor_views.hpp"

namespace backplane::legacy {
namespace {

constexpr uint32_t type_q4_2 = 4;
constexpr uint32_t type_q4_3 = 5;
constexpr size_t nibble_bytes = 16; // of a block of 32

template <class Number>
Number number_at(const std::byte *bytes, size_t index) {
    Number number{};
    std::memcpy(&number, bytes + index * sizeof number, sizeof number);
    return number;
}

// Until ggjt v2, byte j held quants 2j and 2j + 1.
int paired_quant(const std::byte *nibbles, size_t i) {
    return std::to_integer<int>(nibbles[i / 2]) >> (i % 2 * 4) & 15;
}

enum class Nibbles : uint8_t { as_today, paired };

// A block of 32 is `WideCount` f32 numbers that are f16 today, then `RestBytes` that end in quants.
template <size_t WideCount, size_t RestBytes, Nibbles Order>
void modernize(const std::byte *block, std::byte *out) {
    for (size_t i = 0; i < WideCount; ++i) {
        const bp_f16 half = bp_f32_to_f16(number_at<float>(block, i));
        std::memcpy(out + i * sizeof half, &half, sizeof half);
    }
    block += WideCount * sizeof(float);
    out += WideCount * sizeof(bp_f16);
    std::memcpy(out, block, RestBytes);
    if constexpr (Order == Nibbles::paired) {
        constexpr size_t start = RestBytes - nibble_bytes;
        for (size_t j = 0; j < nibble_bytes; ++j) {
            out[start + j] = static_cast<std::byte>(paired_quant(block + start, j) |
                                                    paired_quant(block + start, j + 16) << 4);
        }
    }
}

template <size_t WideCount, size_t RestBytes, Nibbles Order>
constexpr OldLayout layout_of(bp_type type) {
    return {type, 32, WideCount * sizeof(float) + RestBytes,
            modernize<WideCount, RestBytes, Order>};
}

// Q4_2 and Q4_3 have a scale for every 16 weights, which no block of today can hold.
template <bool HasOffset>
void widen(const std::byte *block, std::byte *out) {
    const float scale = bp_f16_to_f32(number_at<bp_f16>(block, 0));
    const float offset = HasOffset ? bp_f16_to_f32(number_at<bp_f16>(block, 1)) : -8 * scale;
    const std::byte *nibbles = block + (HasOffset ? 2 : 1) * sizeof(bp_f16);
    std::array<bp_f16, 16> weights{};
    for (size_t i = 0; i < weights.size(); ++i) {
        weights[i] = bp_f32_to_f16(scale * static_cast<float>(paired_quant(nibbles, i)) + offset);
    }
    std::memcpy(out, weights.data(), sizeof weights);
}

struct TableRow {
    Container last; // that has it
    uint32_t type;
    OldLayout layout;
};

constexpr auto table = std::to_array<TableRow>({
    {Container::ggjt_1, BP_TYPE_Q4_0, layout_of<1, 16, Nibbles::paired>(BP_TYPE_Q4_0)},
    {Container::ggjt_1, BP_TYPE_Q4_1, layout_of<2, 16, Nibbles::paired>(BP_TYPE_Q4_1)},
    {Container::ggjt_1, BP_TYPE_Q5_0, layout_of<0, 22, Nibbles::paired>(BP_TYPE_Q5_0)},
    {Container::ggjt_1, BP_TYPE_Q5_1, layout_of<0, 24, Nibbles::paired>(BP_TYPE_Q5_1)},
    {Container::ggjt_1, type_q4_2, {BP_TYPE_F16, 16, 10, widen<false>, "q4_2"}},
    {Container::ggjt_1, type_q4_3, {BP_TYPE_F16, 16, 12, widen<true>, "q4_3"}},
    {Container::ggjt_2, BP_TYPE_Q4_0, layout_of<1, 16, Nibbles::as_today>(BP_TYPE_Q4_0)},
    {Container::ggjt_2, BP_TYPE_Q4_1, layout_of<2, 16, Nibbles::as_today>(BP_TYPE_Q4_1)},
    {Container::ggjt_2, BP_TYPE_Q8_0, layout_of<1, 32, Nibbles::as_today>(BP_TYPE_Q8_0)},
});

size_t f32_count_of(const OldLayout &layout) {
    return (layout.block_bytes - nibble_bytes) / sizeof(float);
}

// A planar row has all its offsets (if it is Q4_1), then all its scales, then all its quants.
void gather_blocks(const OldLayout &layout, const std::byte *row, size_t blocks, std::byte *out) {
    const size_t fields = f32_count_of(layout);
    for (size_t block = 0; block < blocks; ++block) {
        for (size_t field = fields; field-- > 0;) {
            out = std::copy_n(row + (field * blocks + block) * sizeof(float), sizeof(float), out);
        }
        out = std::copy_n(row + fields * blocks * sizeof(float) + block * nibble_bytes,
                          nibble_bytes, out);
    }
}

bool could_be_scale(float number) {
    return number == 0 || (std::abs(number) > 1e-12f && std::abs(number) < 1e4f);
}

} // namespace

const OldLayout *find_old_layout(Container container, uint32_t type) {
    const auto found = std::ranges::find_if(
        table, [&](const TableRow &row) { return row.type == type && container <= row.last; });
    return found == table.end() ? nullptr : &found->layout;
}

bool has_planar_rows(const OldLayout &layout, std::span<const std::byte> rows, uint64_t columns) {
    const size_t row_bytes = layout.bytes_of(columns);
    const size_t fields = f32_count_of(layout);
    int64_t votes = 0;
    for (; !rows.empty(); rows = rows.subspan(row_bytes)) {
        for (size_t i = 0; i < columns / layout.block_length * fields; ++i) {
            const std::byte *block = &rows[i / fields * layout.block_bytes];
            votes += int{could_be_scale(number_at<float>(rows.data(), i))} -
                     int{could_be_scale(number_at<float>(block, i % fields))};
        }
    }
    return votes > 0;
}

Tensor converted(Tensor tensor, const OldLayout &layout, bool is_planar, ReadBytes read_stored) {
    const uint64_t blocks = tensor.shape[0] / layout.block_length;
    const uint64_t row_bytes = bp_row_bytes(tensor.type, tensor.shape[0]);
    const auto read_rows = [=, &layout](uint64_t first, uint64_t count, std::byte *out) {
        const uint64_t stored_row_bytes = blocks * layout.block_bytes;
        std::vector<std::byte> stored(count * stored_row_bytes);
        read_stored(first * stored_row_bytes, stored);
        if (is_planar) {
            const std::vector<std::byte> planar = stored;
            for (size_t row = 0; row < planar.size(); row += stored_row_bytes) {
                gather_blocks(layout, &planar[row], blocks, &stored[row]);
            }
        }
        const uint64_t out_bytes = row_bytes / blocks;
        for (uint64_t block = 0; block < count * blocks; ++block) {
            layout.convert(&stored[block * layout.block_bytes], out + block * out_bytes);
        }
    };
    return computed(std::move(tensor), row_bytes, read_rows);
}

} // namespace backplane::legacy
