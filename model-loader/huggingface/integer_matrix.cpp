#include "integer_matrix.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backplane/decode.h"
#include "stored_tensor.hpp"

namespace backplane {
namespace {

constexpr uint64_t block_length = 32;
constexpr uint64_t word_bits = 32;

// Says how a table of cells lies in a tensor of two dimensions, which is a series of lines.
struct CellLayout {
    uint64_t bits = 0;          // of a cell
    bool is_transposed = false; // A line is a column of the table, and not a row.
    bool packs_lines = false;   // A word holds cells of several lines, and not neighbours in one.
    bool has_awq_order = false; // A word holds its even cells first, and then its odd ones.
    bool is_less_one = false;   // One was taken from each cell of a word, by a single subtraction.
    bool is_signed = false;     // Otherwise zero is the middle of a cell's range.
};

// Holds a table's place in its file, once its shape has been checked.
struct CellTable {
    CellTable(const Stored &stored, const CellLayout &form, uint64_t rows, uint64_t column_count)
        : file(stored.file), layout(form), columns(column_count) {
        const uint64_t element_bits = stored.dtype() == "I32" ? word_bits : layout.bits;
        const auto packed = [&](uint64_t cells) {
            return (cells * layout.bits + element_bits - 1) / element_bits;
        };
        const uint64_t along = layout.is_transposed ? rows : columns;
        const uint64_t across = layout.is_transposed ? columns : rows;
        const uint64_t line_length = layout.packs_lines ? along : packed(along);
        lines = layout.packs_lines ? packed(across) : across;
        if (stored.shape() != std::vector{line_length, lines}) {
            throw stored.record["shape"].must_be(fmt::format("[{}, {}]", lines, line_length));
        }
        line_bytes = line_length * element_bits / 8;
        start = stored.start(lines * line_bytes);
    }

    std::shared_ptr<const InputFile> file;
    CellLayout layout;
    uint64_t columns;
    uint64_t lines = 0;
    uint64_t line_bytes = 0;
    uint64_t start = 0;
};

// Holds some rows of a table. In every layout, a cell's place in bits is the sum of one number for
// its row and one for its column.
class Cells {
public:
    // `first` is a multiple of the cells in a word.
    Cells(const CellTable &table, uint64_t first, uint64_t count) : layout_(table.layout) {
        const uint64_t line_bytes = read(table, first, count);
        row_places_ = places(count, layout_.is_transposed, line_bytes);
        column_places_ = places(table.columns, !layout_.is_transposed, line_bytes);
        if (layout_.is_less_one) {
            const uint32_t ones = UINT32_MAX / ((1U << layout_.bits) - 1);
            std::ranges::for_each(words_, [=](uint32_t &word) { word += ones; });
        }
    }

    uint32_t bits_at(uint64_t row, uint64_t column) const {
        const uint64_t place = row_places_[row] + column_places_[column];
        return words_[place / word_bits] >> place % word_bits & ((1U << layout_.bits) - 1);
    }

    int integer_at(uint64_t row, uint64_t column) const {
        const int middle = 1 << (layout_.bits - 1);
        return (static_cast<int>(bits_at(row, column)) ^ (layout_.is_signed ? middle : 0)) - middle;
    }

private:
    // Returns the bytes that a line has in memory.
    uint64_t read(const CellTable &table, uint64_t first, uint64_t count) {
        const auto space = [&](uint64_t bytes) {
            words_.resize((bytes + sizeof(uint32_t) - 1) / sizeof(uint32_t));
            return std::as_writable_bytes(std::span(words_)).first(bytes);
        };
        if (!layout_.is_transposed) {
            const uint64_t each = layout_.packs_lines ? word_bits / layout_.bits : 1;
            table.file->read(table.start + first / each * table.line_bytes,
                             space((count + each - 1) / each * table.line_bytes));
            return table.line_bytes;
        }
        const uint64_t row_bits = layout_.packs_lines ? word_bits : layout_.bits;
        const uint64_t skipped = first * row_bits / 8;
        const uint64_t whole_words = (count * row_bits + word_bits - 1) / word_bits;
        const uint64_t strip = std::min(whole_words * sizeof(uint32_t), table.line_bytes - skipped);
        const std::span<std::byte> strips = space(table.lines * strip);
        if (strip == table.line_bytes) {
            table.file->read(table.start, strips);
            return strip;
        }
        for (uint64_t line = 0; line < table.lines; ++line) {
            table.file->read(table.start + line * table.line_bytes + skipped,
                             strips.subspan(line * strip, strip));
        }
        return strip;
    }

    std::vector<uint64_t> places(uint64_t count, bool is_along_line, uint64_t line_bytes) const {
        const uint64_t each = layout_.packs_lines ? word_bits / layout_.bits : 1;
        std::vector<uint64_t> list(count);
        for (uint64_t i = 0; i < count; ++i) {
            const uint64_t slot = layout_.has_awq_order ? i / 8 * 8 + i % 2 * 4 + i % 8 / 2 : i;
            list[i] = is_along_line ? slot * each * layout_.bits
                                    : i / each * line_bytes * 8 + i % each * layout_.bits;
        }
        return list;
    }

    CellLayout layout_;
    std::vector<uint32_t> words_;
    std::vector<uint64_t> row_places_;
    std::vector<uint64_t> column_places_;
};

// ---- Checking a matrix -------------------------------------------------------------------------

FileError inexact(const std::filesystem::path &path, std::string_view name,
                  std::string_view cause) {
    return {path,
            "tensor {} {}, which no weight type holds exactly; download the unquantized "
            "model, or a GGUF file",
            quoted_excerpt(name), cause};
}

// Returns the number of lines, and the length of each.
std::pair<uint64_t, uint64_t> sides_of(const Stored &stored,
                                       std::initializer_list<std::string_view> dtypes) {
    if (std::ranges::count(dtypes, stored.dtype()) == 0) {
        throw inexact(stored.file->path(), stored.record.key(), "is " + printable(stored.dtype()));
    }
    const std::vector<uint64_t> shape = stored.shape();
    const auto is_sane = [](uint64_t side) { return side != 0 && side <= 1 << 24; };
    if (shape.size() != 2 || !std::ranges::all_of(shape, is_sane)) {
        throw stored.record["shape"].must_be("that of a matrix with sides from 1 to 2^24");
    }
    return {shape[1], shape[0]};
}

// Reads a vector of `count` integers of 32 or 64 bits, of which the lower 32 are kept.
std::vector<uint32_t> read_integers(const Stored &stored, uint64_t count) {
    const uint64_t words_each = stored.dtype() == "I64" ? 2 : 1;
    const uint64_t start = stored.start(count * words_each * sizeof(uint32_t));
    std::vector<uint32_t> words(count * words_each);
    stored.file->read(start, std::as_writable_bytes(std::span(words)));
    for (uint64_t i = 0; i < count; ++i) {
        words[i] = words[i * words_each];
    }
    words.resize(count);
    return words;
}

struct MatrixSizes {
    uint64_t rows;
    uint64_t columns;
    uint64_t groups; // in a row
    uint64_t bits;
};

// The layers of one model may differ in their bits and groups, so these come from the shapes.
MatrixSizes sizes_of(const IntegerMatrix &matrix) {
    const auto [scale_lines, scale_length] = sides_of(matrix.scales, {"F16", "BF16"});
    if (matrix.packing == Quantization::compressed_tensors) {
        if (!matrix.shape) {
            return {scale_lines, sides_of(matrix.quants, {"I8"}).second, scale_length, 8};
        }
        const uint64_t columns = std::max(read_integers(*matrix.shape, 2)[1], 1U);
        const uint64_t words = sides_of(matrix.quants, {"I32"}).second;
        return {scale_lines, columns, scale_length, words * word_bits / columns};
    }
    const uint64_t lines = sides_of(matrix.quants, {"I32"}).first;
    if (matrix.packing == Quantization::awq) {
        return {scale_length, lines, scale_lines, 4};
    }
    const uint64_t bits = sides_of(matrix.zeros.value(), {"I32"}).second * word_bits / scale_length;
    return {scale_length, lines * word_bits / std::max<uint64_t>(bits, 1), scale_lines, bits};
}

void check_groups(const IntegerMatrix &matrix, const MatrixSizes &sizes) {
    const std::filesystem::path &path = matrix.quants.file->path();
    if (sizes.bits != 4 && sizes.bits != 8) {
        throw inexact(path, matrix.name, fmt::format("has quants of {} bits", sizes.bits));
    }
    if (sizes.columns % (sizes.groups * block_length) != 0) {
        throw inexact(path, matrix.name,
                      fmt::format("has {} columns in {} groups", sizes.columns, sizes.groups));
    }
    if (matrix.column_groups) {
        const std::vector<uint32_t> groups = read_integers(*matrix.column_groups, sizes.columns);
        for (uint64_t column = 0; column < sizes.columns; ++column) {
            if (groups[column] != column / (sizes.columns / sizes.groups)) {
                throw inexact(path, matrix.name, "has its groups in the order of the activations");
            }
        }
    }
}

std::optional<CellTable> zero_table(const IntegerMatrix &matrix, const MatrixSizes &sizes) {
    if (!matrix.zeros) {
        return std::nullopt;
    }
    CellLayout layout{.bits = sizes.bits};
    if (matrix.packing != Quantization::compressed_tensors) {
        sides_of(*matrix.zeros, {"I32"});
        layout.is_transposed = true;
        layout.has_awq_order = matrix.packing == Quantization::awq;
        layout.is_less_one = matrix.packing == Quantization::gptq;
    } else if (matrix.zeros->dtype() == "I32") {
        layout.packs_lines = true;
    } else {
        sides_of(*matrix.zeros, {"I8"});
        layout = {.bits = 8, .is_signed = true};
    }
    return CellTable(*matrix.zeros, layout, sizes.rows, sizes.groups);
}

// The first rows tell. If a later one proves them wrong, its conversion fails.
bool is_symmetric(const std::optional<CellTable> &zeros, const MatrixSizes &sizes) {
    if (!zeros) {
        return true;
    }
    const uint64_t rows = std::min(sizes.rows, BandCache::band_rows);
    const Cells cells(*zeros, 0, rows);
    for (uint64_t i = 0; i < rows * sizes.groups; ++i) {
        if (cells.integer_at(i % rows, i / rows) != 0) {
            return false;
        }
    }
    return true;
}

// ---- Converting it -----------------------------------------------------------------------------

// Writes the quants of 32 columns, without a sign if they have 4 bits.
void pack_quants(const Cells &cells, uint64_t row, uint64_t first, uint64_t bits, std::byte *out) {
    for (uint64_t i = 0; i < block_length * bits / 8; ++i) {
        const int quant = cells.integer_at(row, first + i);
        out[i] = static_cast<std::byte>(
            bits == 8 ? quant : (quant + 8) | (cells.integer_at(row, first + i + 16) + 8) << 4);
    }
}

struct BandConverter {
    std::string name;
    bp_type type;
    CellTable quants;
    CellTable scales;
    std::optional<CellTable> zeros;
    bool has_bf16_scales;

    // Returns the scales by group and then by row. F16 holds each BF16 from 2^-17 up, and rounds
    // smaller ones by at most 2^-25, which counts for nothing beside groups of an ordinary size.
    std::vector<bp_f16> read_scales(uint64_t first, uint64_t count) const {
        const Cells cells(scales, first, count);
        std::vector<bp_f16> halves(count * scales.columns);
        float largest = 0;
        bool is_exact = true;
        for (uint64_t i = 0; i < halves.size(); ++i) {
            halves[i] = static_cast<bp_f16>(cells.bits_at(i % count, i / count));
            if (has_bf16_scales) {
                const float scale = bp_bf16_to_f32(halves[i]);
                halves[i] = bp_f32_to_f16(scale);
                largest = std::max(largest, std::abs(scale));
                is_exact &= bp_f16_to_f32(halves[i]) == scale;
            }
        }
        if (!is_exact && (largest < 0x1p-14f || largest >= 0x1p16f)) {
            throw inexact(scales.file->path(), name, "has scales beyond the range of F16");
        }
        return halves;
    }

    void operator()(uint64_t first, uint64_t count, std::byte *out) const {
        const Cells cells(quants, first, count);
        const std::vector<bp_f16> halves = read_scales(first, count);
        const auto zero_cells = zeros ? std::optional(Cells(*zeros, first, count)) : std::nullopt;
        const bp_type_traits traits = bp_traits(type);
        const bool has_zero_points = type == BP_TYPE_INT4_128 || type == BP_TYPE_INT4_32;
        const uint64_t header_bytes = (has_zero_points ? 2 : 1) * sizeof(bp_f16);
        const uint64_t bits = quants.layout.bits;
        const uint64_t blocks = quants.columns / traits.block_length;
        for (uint64_t block = 0; block < blocks; ++block) {
            const uint64_t group = block / (blocks / scales.columns);
            for (uint64_t row = 0; row < count; ++row) {
                const int zero = zero_cells ? zero_cells->integer_at(row, group) : 0;
                if (has_zero_points ? zero < -8 || zero > 8 : zero != 0) {
                    throw inexact(quants.file->path(), name,
                                  has_zero_points ? "has zero points beyond its quants"
                                                  : "has zero points only in its later rows");
                }
                const bp_f16 header[] = {halves[group * count + row],
                                         bp_f32_to_f16(static_cast<float>(zero + 8))};
                std::byte *to = out + (row * blocks + block) * traits.block_bytes;
                std::memcpy(to, header, header_bytes);
                for (uint64_t i = 0; i < traits.block_length; i += block_length) {
                    pack_quants(cells, row, block * traits.block_length + i, bits,
                                to + header_bytes + i * bits / 8);
                }
            }
        }
    }
};

} // namespace

Tensor integer_tensor(const IntegerMatrix &matrix, BandCache &cache) {
    const MatrixSizes sizes = sizes_of(matrix);
    check_groups(matrix, sizes);
    const bool is_transposed = matrix.packing != Quantization::compressed_tensors;
    const bool is_awq = matrix.packing == Quantization::awq;
    const CellLayout layout{.bits = sizes.bits,
                            .is_transposed = is_transposed,
                            .packs_lines = is_transposed && !is_awq,
                            .has_awq_order = is_awq,
                            .is_signed = matrix.quants.dtype() == "I8"};
    BandConverter converter{.name = matrix.name,
                            .type = sizes.bits == 4 ? BP_TYPE_Q4_0 : BP_TYPE_Q8_0,
                            .quants = {matrix.quants, layout, sizes.rows, sizes.columns},
                            .scales = {matrix.scales,
                                       {.bits = 16, .is_transposed = is_transposed},
                                       sizes.rows,
                                       sizes.groups},
                            .zeros = zero_table(matrix, sizes),
                            .has_bf16_scales = matrix.scales.dtype() == "BF16"};
    if (sizes.bits == 4 &&
        sizes.columns / sizes.groups % bp_traits(BP_TYPE_INT4_128).block_length == 0) {
        converter.type = BP_TYPE_INT4_128;
    } else if (!is_symmetric(converter.zeros, sizes)) {
        if (sizes.bits != 4) {
            throw inexact(matrix.quants.file->path(), matrix.name, "has zero points beside 8 bits");
        }
        converter.type = BP_TYPE_INT4_32;
    }
    Tensor tensor{
        .name = matrix.name, .type = converter.type, .shape = {sizes.columns, sizes.rows}};
    check_tensor_form(tensor, matrix.quants.file->path());
    return cache.view(std::move(tensor), std::move(converter));
}

} // namespace backplane
