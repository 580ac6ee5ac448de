#include "tensor_views.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/decode.h"

namespace backplane {
namespace {

// Gathers columns of `source` as rows. Each source row gives one strip, and enough strips are
// turned at a time to fill whole cache lines of the result.
template <size_t ValueBytes>
void read_columns(const Tensor &source, uint64_t first, uint64_t count, std::byte *out) {
    constexpr uint64_t strips_at_once = 32;
    const uint64_t width = source.shape[0];
    const uint64_t height = source.shape[1];
    const uint64_t strip_bytes = count * ValueBytes;
    std::vector<std::byte> strips(strips_at_once * strip_bytes);

    for (uint64_t top = 0; top < height; top += strips_at_once) {
        const uint64_t rows = std::min(strips_at_once, height - top);
        for (uint64_t row = 0; row < rows; ++row) {
            source.read(((top + row) * width + first) * ValueBytes,
                        {&strips[row * strip_bytes], strip_bytes});
        }
        for (uint64_t column = 0; column < count; ++column) {
            const std::byte *from = &strips[column * ValueBytes];
            std::byte *to = out + (column * height + top) * ValueBytes;
            for (uint64_t row = 0; row < rows; ++row) {
                std::memcpy(to + row * ValueBytes, from + row * strip_bytes, ValueBytes);
            }
        }
    }
}

// Within a head, the even rows of the result are one run of the source, and the odd rows another.
void read_interleaved(const Tensor &source, uint64_t head_size, uint64_t first, uint64_t count,
                      std::byte *out) {
    const uint64_t row_bytes = bp_row_bytes(source.type, source.shape[0]);
    std::vector<std::byte> run;
    for (uint64_t head = first - first % head_size; head < first + count; head += head_size) {
        const uint64_t begin = std::max(head, first);
        const uint64_t end = std::min(head + head_size, first + count);
        for (uint64_t row = begin; row < std::min(begin + 2, end); ++row) {
            const uint64_t rows = (end - row + 1) / 2;
            const uint64_t source_row = head + (row - head) / 2 + row % 2 * (head_size / 2);
            run.resize(rows * row_bytes);
            source.read(source_row * row_bytes, run);
            for (uint64_t i = 0; i < rows; ++i) {
                std::memcpy(out + (row + 2 * i - first) * row_bytes, &run[i * row_bytes],
                            row_bytes);
            }
        }
    }
}

} // namespace

Tensor computed(Tensor view, uint64_t unit_bytes, ReadUnits read_units) {
    view.mapping = nullptr;
    view.read = [name = view.name, size = view.byte_count(), unit_bytes,
                 read = std::move(read_units)](uint64_t offset, std::span<std::byte> out) {
        if (offset > size || out.size() > size - offset || offset % unit_bytes != 0 ||
            out.size() % unit_bytes != 0) {
            throw std::runtime_error(fmt::format("a read of {} is not of whole rows", name));
        }
        if (!out.empty()) {
            read(offset / unit_bytes, out.size() / unit_bytes, out.data());
        }
    };
    return view;
}

Tensor widened_to_f32(Tensor source) {
    if (source.type == BP_TYPE_F32) {
        return source;
    }
    Tensor view{.name = source.name, .type = BP_TYPE_F32, .shape = source.shape};
    return computed(std::move(view), sizeof(float),
                    [source](uint64_t first, uint64_t count, std::byte *out) {
                        std::vector<std::byte> stored(bp_row_bytes(source.type, count));
                        source.read(bp_row_bytes(source.type, first), stored);
                        std::vector<float> values(count);
                        bp_decode(source.type, stored.data(), count, values.data());
                        std::memcpy(out, values.data(), count * sizeof(float));
                    });
}

Tensor transposed(Tensor source) {
    Tensor view{
        .name = source.name, .type = source.type, .shape = {source.shape[1], source.shape[0]}};
    const uint64_t row_bytes = bp_row_bytes(view.type, view.shape[0]);
    const auto read = source.type == BP_TYPE_F32 ? read_columns<4> : read_columns<2>;
    return computed(std::move(view), row_bytes, std::bind_front(read, std::move(source)));
}

Tensor with_interleaved_heads(Tensor source, uint64_t head_size) {
    const uint64_t row_bytes = bp_row_bytes(source.type, source.shape[0]);
    Tensor view{.name = source.name, .type = source.type, .shape = source.shape};
    return computed(std::move(view), row_bytes,
                    std::bind_front(read_interleaved, std::move(source), head_size));
}

Tensor make_vector(std::string name, std::vector<float> values) {
    Tensor view{.name = std::move(name), .type = BP_TYPE_F32, .shape = {values.size()}};
    return computed(std::move(view), sizeof(float),
                    [held = std::move(values)](uint64_t first, uint64_t count, std::byte *out) {
                        std::memcpy(out, &held[first], count * sizeof(float));
                    });
}

} // namespace backplane
