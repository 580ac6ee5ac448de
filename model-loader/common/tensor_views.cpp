#include "tensor_views.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>

#include <fmt/format.h>

#include "backplane/decode.h"

#include "file.hpp"
#include "scaled_blocks.hpp"

namespace backplane {
namespace {

void require(bool holds, const Tensor &tensor, std::string_view wanted) {
    if (!holds) {
        throw std::invalid_argument(fmt::format("tensor {} is {} [{}], and needs {}", tensor.name,
                                                tensor.type_name(), fmt::join(tensor.shape, ", "),
                                                wanted));
    }
}

void require_floats(const Tensor &tensor) {
    require(bp_traits(tensor.type).block_length == 1, tensor, "a float type");
}

uint64_t row_bytes(const Tensor &tensor) {
    return bp_row_bytes(tensor.type, tensor.shape[0]);
}

// Returns a tensor with the source's name, type and shape, and no data yet.
Tensor like(const Tensor &source) {
    return {.name = source.name, .type = source.type, .shape = source.shape, .hints = source.hints};
}

// Has `view` read the source's bytes from `skipped` on.
Tensor shifted(Tensor view, const Tensor &source, uint64_t skipped) {
    view.read = [read = source.read, skipped](uint64_t offset, std::span<std::byte> out) {
        read(skipped + offset, out);
    };
    view.mapping = source.mapping ? source.mapping + skipped : nullptr;
    return view;
}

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

// Rows that lie close together are read at once, with those between them.
void gather_rows(const Tensor &source, std::span<const uint64_t> rows, std::byte *out) {
    constexpr uint64_t max_read_per_wanted = 4;
    const uint64_t bytes = row_bytes(source);
    const auto [lowest, highest] = std::ranges::minmax(rows);
    if (highest - lowest >= max_read_per_wanted * rows.size()) {
        const size_t half = rows.size() / 2;
        gather_rows(source, rows.first(half), out);
        gather_rows(source, rows.subspan(half), out + half * bytes);
        return;
    }
    std::vector<std::byte> span((highest - lowest + 1) * bytes);
    source.read(lowest * bytes, span);
    for (const uint64_t row : rows) {
        out = std::copy_n(&span[(row - lowest) * bytes], bytes, out);
    }
}

bool picks_whole_blocks(bp_type type, uint64_t count, const Pick &pick) {
    const uint64_t length = bp_traits(type).block_length;
    for (uint64_t column = 0; column < count && length > 1; ++column) {
        const uint64_t start = pick(column - column % length);
        if (count % length != 0 || start % length != 0 || pick(column) != start + column % length) {
            return false;
        }
    }
    return true;
}

// Returns the rows of the keys, or with 1 those of the values, as a matrix for each head.
Tensor latent_rows(Tensor source, uint64_t heads, uint64_t key_size, size_t run) {
    require(source.shape.size() == 2 && heads != 0 && key_size != 0 &&
                source.shape[1] / heads > key_size,
            source, fmt::format("{} heads of more than {} rows", heads, key_size));
    const std::vector runs = {key_size, source.shape[1] / heads - key_size};
    Tensor view = ungrouped_rows(std::move(source), heads, runs, run, 1);
    view.shape = {view.shape[0], runs[run], heads};
    return view;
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
            InputFile::read_together(
                [&] { read(offset / unit_bytes, out.size() / unit_bytes, out.data()); });
        }
    };
    return view;
}

Tensor make_vector(std::string name, std::vector<float> values) {
    Tensor view{.name = std::move(name), .type = BP_TYPE_F32, .shape = {values.size()}};
    return computed(std::move(view), sizeof(float),
                    [held = std::move(values)](uint64_t first, uint64_t count, std::byte *out) {
                        std::memcpy(out, &held[first], count * sizeof(float));
                    });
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

Tensor rounded_to_f16(Tensor source) {
    if (source.type == BP_TYPE_F16) {
        return source;
    }
    Tensor view{.name = source.name, .type = BP_TYPE_F16, .shape = source.shape};
    return computed(std::move(view), sizeof(bp_f16),
                    [floats = widened_to_f32(std::move(source))](uint64_t first, uint64_t count,
                                                                 std::byte *out) {
                        std::vector<float> values(count);
                        floats.read(first * sizeof(float),
                                    std::as_writable_bytes(std::span(values)));
                        std::vector<bp_f16> halves(count);
                        std::ranges::transform(values, halves.begin(), bp_f32_to_f16);
                        std::memcpy(out, halves.data(), count * sizeof(bp_f16));
                    });
}

Tensor with_values(Tensor source, float (*function)(float)) {
    source = widened_to_f32(std::move(source));
    return computed(like(source), sizeof(float),
                    [source, function](uint64_t first, uint64_t count, std::byte *out) {
                        std::vector<float> values(count);
                        source.read(first * sizeof(float),
                                    std::as_writable_bytes(std::span(values)));
                        std::ranges::transform(values, values.begin(), function);
                        std::memcpy(out, values.data(), count * sizeof(float));
                    });
}

Tensor concatenated(std::vector<Tensor> matrices) {
    Tensor view = like(matrices.at(0));
    std::vector<uint64_t> starts = {0}; // of each matrix, and then the number of all rows
    for (const Tensor &matrix : matrices) {
        require(matrix.shape.size() == 2 && matrix.shape[0] == view.shape[0] &&
                    matrix.type == view.type,
                matrix, "to be a matrix with rows like those of its other parts");
        starts.push_back(starts.back() + matrix.shape[1]);
        view.hints &= matrix.hints;
    }
    view.shape[1] = starts.back();
    const uint64_t bytes = row_bytes(view);
    const auto read = [parts = std::make_shared<const std::vector<Tensor>>(std::move(matrices)),
                       starts, bytes](uint64_t first, uint64_t count, std::byte *out) {
        for (uint64_t row = first, run = 0; row < first + count; row += run) {
            const auto next = std::ranges::upper_bound(starts, row);
            run = std::min(*next, first + count) - row;
            (*parts)[next - starts.begin() - 1].read((row - next[-1]) * bytes,
                                                     {out + (row - first) * bytes, run * bytes});
        }
    };
    return computed(std::move(view), bytes, read);
}

Tensor side_by_side(Tensor left, Tensor right) {
    Tensor halves = stacked({std::move(left), std::move(right)});
    const uint64_t rows = halves.shape[1];
    halves.shape = {halves.shape[0], 2 * rows};
    halves = picked_rows(halves, 2 * rows, [=](uint64_t at) { return at % 2 * rows + at / 2; });
    halves.shape = {2 * halves.shape[0], rows};
    return halves;
}

Tensor stacked(std::vector<Tensor> matrices) {
    std::vector<uint64_t> shape = matrices.at(0).shape;
    for (const Tensor &matrix : matrices) {
        require(matrix.shape.size() == 2 && matrix.shape == shape &&
                    matrix.type == matrices[0].type,
                matrix, "to be a matrix like the other experts'");
    }
    shape.push_back(matrices.size());
    Tensor view = concatenated(std::move(matrices));
    view.shape = shape;
    return view;
}

Tensor transposed(Tensor source) {
    if (source.shape.size() == 1) {
        return source;
    }
    require_floats(source);
    Tensor view = like(source);
    view.shape.resize(2);
    if (source.shape.size() > 2) {
        std::vector<Tensor> matrices;
        for (uint64_t start = 0; start < source.byte_count(); start += view.byte_count()) {
            matrices.push_back(transposed(shifted(view, source, start)));
        }
        return stacked(std::move(matrices));
    }
    std::swap(view.shape[0], view.shape[1]);
    const auto read = source.type == BP_TYPE_F32       ? read_columns<4>
                      : source.type == BP_TYPE_F8_E4M3 ? read_columns<1>
                                                       : read_columns<2>;
    return computed(view, row_bytes(view), std::bind_front(read, std::move(source)));
}

Tensor picked_columns(Tensor source, uint64_t count, Pick pick) {
    if (!picks_whole_blocks(source.type, count, pick)) {
        source = in_short_blocks(std::move(source));
        require(picks_whole_blocks(source.type, count, pick), source,
                "a float type, or blocks that can be moved whole");
    }
    const uint64_t length = bp_traits(source.type).block_length;
    Tensor view = like(source);
    view.shape[0] = count;
    const auto read = [source = std::move(source), length, blocks = count / length,
                       pick = std::move(pick)](uint64_t first, uint64_t rows, std::byte *out) {
        const uint64_t block_bytes = bp_row_bytes(source.type, length);
        const uint64_t bytes = row_bytes(source);
        std::vector<std::byte> stored(rows * bytes);
        source.read(first * bytes, stored);
        for (uint64_t block = 0; block < blocks; ++block) {
            const uint64_t from = pick(block * length) / length * block_bytes;
            for (uint64_t row = 0; row < rows; ++row) {
                std::memcpy(out + (row * blocks + block) * block_bytes,
                            &stored.at(row * bytes + from), block_bytes);
            }
        }
    };
    return computed(view, row_bytes(view), read);
}

Tensor alternate_columns(Tensor source, uint64_t first) {
    const uint64_t columns = source.shape.at(0);
    require(columns % 2 == 0, source, "rows of an even length");
    return picked_columns(widened_to_f32(std::move(source)), columns / 2,
                          [=](uint64_t column) { return 2 * column + first; });
}

uint64_t row_count(const Tensor &tensor) {
    return tensor.shape.at(tensor.shape.size() > 1 ? 1 : 0);
}

Tensor picked_rows(Tensor source, uint64_t count, Pick pick) {
    if (source.shape.size() == 1) {
        return picked_columns(widened_to_f32(std::move(source)), count, std::move(pick));
    }
    Tensor view = like(source);
    view.shape[1] = count;
    const auto read = [source = std::move(source), count,
                       pick = std::move(pick)](uint64_t first, uint64_t wanted, std::byte *out) {
        std::vector<uint64_t> rows;
        for (uint64_t row = first; row < first + wanted; ++row) {
            rows.push_back(row / count * source.shape[1] + pick(row % count));
        }
        gather_rows(source, rows, out);
    };
    return computed(view, row_bytes(view), read);
}

Tensor row_range(Tensor source, uint64_t first, uint64_t count) {
    require(source.shape.size() <= 2 && first + count <= row_count(source), source,
            fmt::format("to be a matrix of {} rows or more", first + count));
    if (source.shape.size() == 1) {
        return picked_rows(std::move(source), count, [=](uint64_t row) { return first + row; });
    }
    Tensor view = like(source);
    view.shape[1] = count;
    return shifted(std::move(view), source, first * row_bytes(source));
}

Tensor alternate_rows(Tensor source, uint64_t run, uint64_t first) {
    const uint64_t rows = row_count(source);
    require(run != 0 && rows % (2 * run) == 0, source,
            fmt::format("pairs of runs of {} rows", run));
    return picked_rows(std::move(source), rows / 2,
                       [=](uint64_t row) { return (2 * (row / run) + first) * run + row % run; });
}

Tensor ungrouped_rows(Tensor source, uint64_t groups, std::vector<uint64_t> runs, size_t first,
                      size_t count) {
    std::vector<uint64_t> starts = {0}; // of the runs in a group, and of the next group
    std::partial_sum(runs.begin(), runs.end(), std::back_inserter(starts));
    const uint64_t rows = row_count(source);
    require(groups != 0 && rows % groups == 0 && rows / groups == starts.back(), source,
            fmt::format("{} groups of {} rows", groups, starts.back()));
    const auto pick = [=](uint64_t row) {
        size_t run = first;
        for (; row >= groups * runs[run]; ++run) {
            row -= groups * runs[run];
        }
        return row / runs[run] * starts.back() + starts[run] + row % runs[run];
    };
    return picked_rows(std::move(source), groups * (starts.at(first + count) - starts[first]),
                       pick);
}

Tensor latent_key_matrices(Tensor source, uint64_t heads, uint64_t key_size) {
    const Tensor keys = widened_to_f32(latent_rows(std::move(source), heads, key_size, 0));
    const uint64_t latent = keys.shape[0];
    const auto read = [=](uint64_t first, uint64_t count, std::byte *out) {
        std::vector<float> matrix(key_size * latent);
        for (uint64_t row = first; row < first + count; ++row) {
            if (row == first || row % latent == 0) {
                keys.read(row / latent * matrix.size() * sizeof(float),
                          std::as_writable_bytes(std::span(matrix)));
            }
            for (uint64_t column = 0; column < key_size; ++column, out += sizeof(float)) {
                std::memcpy(out, &matrix[column * latent + row % latent], sizeof(float));
            }
        }
    };
    return computed({.name = keys.name, .shape = {key_size, latent, heads}},
                    key_size * sizeof(float), read);
}

Tensor latent_value_matrices(Tensor source, uint64_t heads, uint64_t key_size) {
    return latent_rows(std::move(source), heads, key_size, 1);
}

} // namespace backplane
