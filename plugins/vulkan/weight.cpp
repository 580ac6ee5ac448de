#include "weight.hpp"

#include <cmath>
#include <cstring>
#include <mutex>

#include "backplane/strip_packing.hpp"

namespace backplane::vulkan {
namespace {

using strips::kStripRows;

// A grid has at least 65,535 workgroups a side, and each takes 16 rows or more.
constexpr uint64_t kMostPieceRows = 1 << 19;

size_t strip_bytes(const bp_weight_info &info) {
    const strips::StripFormat &format = *strips::strip_format(info.type);
    return size_t{round_up(info.columns, strips::kGroupColumns)} / format.block_columns *
           format.block_bytes;
}

// The weights of a type with f16 scales are whole multiples of the least f16, so only a large bound
// calls for a scale.
float scale_for(bp_type type, float bound) {
    const float scale = std::ldexp(1.0F, std::ilogb(std::max(bound, 0x1p-100F)) - 14);
    const bool is_half = type == BP_TYPE_F16 || formats::format_of(type).half_scales() != 0;
    return is_half ? std::max(scale, 1.0F) : scale;
}

} // namespace

uint64_t Weight::device_bytes(const bp_weight_info &info) {
    constexpr uint64_t kGranule = 64 << 10; // of allocations, with most drivers
    return round_up(info.rows == 1
                        ? bp_weight_bytes(&info)
                        : strip_bytes(info) * divide_up(info.rows, kStripRows) * info.depth,
                    kGranule);
}

std::vector<float> Weight::read_vector() const {
    std::vector<float> elements(info_.columns);
    plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
    return elements;
}

VkDeviceAddress Weight::vector() {
    if (vector_.size() == 0) {
        const size_t bytes = bp_weight_bytes(&info_);
        vector_ = session_.load(1, bytes, [&](size_t, size_t, std::byte *to) {
            plugin::read_weight(source_, 0, bytes, to);
        });
    }
    return vector_.address();
}

Weight::Pieces Weight::pieces() {
    if (!pieces_) {
        pieces_ = load_pieces();
    }
    return pieces_;
}

Weight::Pieces Weight::load_pieces() const {
    const uint64_t widest_row =
        sizeof(float) * round_up(info_.columns, strips::kGroupColumns) * info_.depth;
    const uint64_t fitting_rows =
        std::min(session_.card().settings.largest_buffer / widest_row, kMostPieceRows);
    const auto piece_rows =
        static_cast<uint32_t>(std::max<uint64_t>(1, fitting_rows / kStripRows) * kStripRows);

    auto pieces = std::make_shared<std::vector<Piece>>();
    for (uint32_t first = 0; first < info_.rows; first += piece_rows) {
        Piece piece{.first_row = first, .rows = std::min(piece_rows, info_.rows - first)};
        float bound = 0;
        std::mutex mutex;
        const auto fill = [&](size_t first_strip, size_t count, std::byte *to) {
            session_.readers().share(count, strip_bytes(info_), [&](size_t skipped, size_t share) {
                const float own =
                    pack(piece, first_strip + skipped, share, to + skipped * strip_bytes(info_));
                const std::lock_guard lock(mutex);
                bound = std::max(bound, own);
            });
        };
        piece.strips = session_.load(size_t{divide_up(piece.rows, kStripRows)} * info_.depth,
                                     strip_bytes(info_), fill);
        piece.scale = scale_for(info_.type, bound);
        pieces->push_back(std::move(piece));
    }
    return pieces;
}

// Through a strip of our own, since the device's memory may be fast only when written in order.
float Weight::pack(const Piece &piece, size_t first_strip, size_t strip_count,
                   std::byte *to) const {
    const size_t row_bytes = bp_row_bytes(info_.type, info_.columns);
    const size_t expert_strips = divide_up(piece.rows, kStripRows);
    std::vector<std::byte> rows(row_bytes * kStripRows);
    std::vector<strips::Plane> strip(divide_up(strip_bytes(info_), sizeof(strips::Plane)));
    float bound = 0;
    for (size_t index = first_strip; index < first_strip + strip_count;
         ++index, to += strip_bytes(info_)) {
        const size_t row = piece.first_row + index % expert_strips * kStripRows;
        const auto count = static_cast<uint32_t>(std::min<size_t>(kStripRows, info_.rows - row));
        plugin::read_weight(source_, (index / expert_strips * info_.rows + row) * row_bytes,
                            count * row_bytes, rows.data());
        strips::strip_format(info_.type)
            ->pack(rows.data(), count, info_.columns, reinterpret_cast<std::byte *>(strip.data()));
        std::memcpy(to, strip.data(), strip_bytes(info_));
        bound = std::max(
            bound, strips::weight_bound(info_.type,
                                        std::as_bytes(std::span(strip)).first(strip_bytes(info_))));
    }
    return bound;
}

} // namespace backplane::vulkan
