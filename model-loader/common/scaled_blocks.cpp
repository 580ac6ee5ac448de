#include "scaled_blocks.hpp"

#include <algorithm>
#include <cstring>

#include "backplane/decode.h"
#include "backplane/graph.h"
#include "tensor_views.hpp"

namespace backplane {
namespace {

std::vector<std::byte> stored_rows(const Tensor &source, uint64_t first, uint64_t count) {
    const uint64_t size = bp_row_bytes(source.type, source.shape[0]);
    std::vector<std::byte> bytes(count * size);
    source.read(first * size, bytes);
    return bytes;
}

// Returns a view of another type, in which convert(from, to) makes each `length` weights.
template <class Convert>
Tensor with_other_blocks(Tensor source, bp_type type, uint64_t length, Convert convert) {
    Tensor view{.name = source.name, .type = type, .shape = source.shape, .hints = source.hints};
    const uint64_t unit_bytes = bp_row_bytes(type, source.shape[0]);
    return computed(
        std::move(view), unit_bytes,
        [=, source = std::move(source)](uint64_t first, uint64_t count, std::byte *out) {
            const std::vector<std::byte> bytes = stored_rows(source, first, count);
            const uint64_t from_step = bp_row_bytes(source.type, length);
            const uint64_t to_step = bp_row_bytes(type, length);
            for (uint64_t i = 0; i < bytes.size() / from_step; ++i) {
                convert(&bytes[i * from_step], out + i * to_step);
            }
        });
}

// Writes one block of `type`, or one float, from the unscaled weights at `from`.
void write_scaled(bp_type type, float scale, const std::byte *from, std::byte *to) {
    if (type == BP_TYPE_F32) {
        scale *= bp_e4m3_to_f32(std::to_integer<bp_e4m3>(*from));
    }
    std::memcpy(to, &scale, sizeof scale);
    if (type == BP_TYPE_NVFP4_256) {
        constexpr size_t factors = sizeof bp_block_nvfp4::factors;
        constexpr size_t nibbles = sizeof bp_block_nvfp4::nibbles;
        for (size_t i = 0; i < 4; ++i, from += sizeof(bp_block_nvfp4)) {
            std::memcpy(to + offsetof(bp_block_nvfp4_256, factors) + i * factors, from, factors);
            std::memcpy(to + offsetof(bp_block_nvfp4_256, nibbles) + i * nibbles, from + factors,
                        nibbles);
        }
    } else if (type != BP_TYPE_F32) {
        std::memcpy(to + sizeof scale, from,
                    type == BP_TYPE_FP8_128  ? 128
                    : type == BP_TYPE_FP8_32 ? 32
                                             : sizeof(bp_block_nvfp4));
    }
}

bp_type scaled_type(const Tensor &source, uint64_t block_columns) {
    const auto fits = [&](uint64_t length) {
        return source.shape[0] % length == 0 && block_columns % length == 0;
    };
    if (source.type == BP_TYPE_NVFP4) {
        return fits(256) ? BP_TYPE_NVFP4_256 : BP_TYPE_NVFP4_64;
    }
    return fits(128) ? BP_TYPE_FP8_128 : fits(32) ? BP_TYPE_FP8_32 : BP_TYPE_F32;
}

bp_block_int4_32 int4_block_at(const std::byte *from) {
    bp_block_int4_32 block;
    std::memcpy(&block, from, sizeof block);
    return block;
}

void int4_to_q4_0(const std::byte *from, std::byte *to) {
    const bp_block_int4_32 source = int4_block_at(from);
    bp_block_q4_0 block{.scale = source.scale};
    std::ranges::copy(source.nibbles, block.nibbles);
    std::memcpy(to, &block, sizeof block);
}

void int4_to_q5_0(const std::byte *from, std::byte *to) {
    const bp_block_int4_32 source = int4_block_at(from);
    const int shift = 16 - static_cast<int>(bp_f16_to_f32(source.zero_point));
    bp_block_q5_0 block{.scale = source.scale};
    for (int i = 0; i < 32; ++i) {
        const int quant = bp_small_quant(source.nibbles, nullptr, i) + shift;
        block.nibbles[i % 16] |= (quant & 15) << (i / 16 * 4);
        block.fifth_bits[i / 8] |= (quant >> 4) << (i % 8);
    }
    std::memcpy(to, &block, sizeof block);
}

} // namespace

Tensor with_scales(Tensor source, Tensor scales, ScaleBlock block) {
    const uint64_t columns = source.shape.at(0);
    const uint64_t rows = source.shape.at(1);
    const uint64_t across = (columns + block.columns - 1) / block.columns;
    const uint64_t down = (rows + block.rows - 1) / block.rows;
    Tensor view{
        .name = source.name, .type = scaled_type(source, block.columns), .shape = source.shape};
    if (view.type != BP_TYPE_F32) {
        view.hints = source.hints | (across == 1 ? uint32_t{BP_WEIGHT_ROW_SCALES} : 0);
    }
    const auto read = [=, type = view.type, source = std::move(source),
                       scales = widened_to_f32(std::move(scales))](uint64_t first, uint64_t count,
                                                                   std::byte *out) {
        const auto start_of = [&](uint64_t row) {
            return (row / rows * down + row % rows / block.rows) * across;
        };
        std::vector<float> values(start_of(first + count - 1) + across - start_of(first));
        scales.read(start_of(first) * sizeof(float), std::as_writable_bytes(std::span(values)));

        const std::vector<std::byte> bytes = stored_rows(source, first, count);
        const bp_type_traits traits = bp_traits(type);
        const uint64_t step = bp_row_bytes(source.type, traits.block_length);
        const std::byte *from = bytes.data();
        for (uint64_t row = first; row < first + count; ++row) {
            const float *own = &values[start_of(row) - start_of(first)];
            for (uint64_t column = 0; column < columns; column += traits.block_length) {
                write_scaled(type, own[column / block.columns], from, out);
                from += step;
                out += traits.block_bytes;
            }
        }
    };
    return computed(view, bp_row_bytes(view.type, columns), read);
}

// A long block is a header of 4 bytes and the quants of four short ones. NVFP4 has factors between.
Tensor in_short_blocks(Tensor source) {
    const bp_type type = source.type == BP_TYPE_FP8_128     ? bp_type{BP_TYPE_FP8_32}
                         : source.type == BP_TYPE_INT4_128  ? bp_type{BP_TYPE_INT4_32}
                         : source.type == BP_TYPE_NVFP4_256 ? bp_type{BP_TYPE_NVFP4_64}
                                                            : source.type;
    if (type == source.type) {
        return source;
    }
    constexpr size_t header = 4;
    const size_t factors = type == BP_TYPE_NVFP4_64 ? sizeof bp_block_nvfp4_64::factors : 0;
    const size_t quants = bp_traits(type).block_bytes - header - factors;
    const uint64_t length = bp_traits(source.type).block_length;
    return with_other_blocks(
        std::move(source), type, length, [=](const std::byte *from, std::byte *to) {
            for (size_t i = 0; i < 4; ++i) {
                to = std::copy_n(from, header, to);
                to = std::copy_n(from + header + i * factors, factors, to);
                to = std::copy_n(from + header + 4 * factors + i * quants, quants, to);
            }
        });
}

Tensor int4_as_gguf_type(Tensor source) {
    constexpr uint64_t rows_at_once = 512;
    const uint64_t rows = source.element_count() / source.shape[0];
    const uint64_t block_bytes = bp_traits(source.type).block_bytes;
    const bp_f16 eight = bp_f32_to_f16(8);
    for (uint64_t first = 0; first < rows; first += rows_at_once) {
        const std::vector<std::byte> bytes =
            stored_rows(source, first, std::min(rows_at_once, rows - first));
        for (size_t at = 0; at < bytes.size(); at += block_bytes) {
            if (int4_block_at(&bytes[at]).zero_point != eight) {
                return with_other_blocks(in_short_blocks(std::move(source)), BP_TYPE_Q5_0, 32,
                                         int4_to_q5_0);
            }
        }
    }
    return with_other_blocks(in_short_blocks(std::move(source)), BP_TYPE_Q4_0, 32, int4_to_q4_0);
}

} // namespace backplane
