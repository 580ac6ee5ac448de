#include "weight.hpp"

#include <cmath>
#include <cstring>
#include <mutex>
#include <utility>

#include "backplane/strip_packing.hpp"
#include "backplane/updates.hpp"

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

// Returns the bytes that a piece has of each expert.
size_t piece_bytes(const bp_weight_info &info, const Weight::Piece &piece) {
    return strip_bytes(info) * divide_up(piece.rows, kStripRows);
}

// The weights of a type whose scales have 16 bits or fewer are not too small for f16, so only a
// large bound calls for a scale.
float scale_for(bp_type type, float bound) {
    const float scale = std::ldexp(1.0F, std::ilogb(std::max(bound, 0x1p-100F)) - 14);
    return formats::has_wide_range(type) ? scale : std::max(scale, 1.0F);
}

} // namespace

uint64_t Weight::matrix_bytes(const bp_weight_info &info) {
    return strip_bytes(info) * divide_up(info.rows, kStripRows) * info.depth;
}

uint64_t Weight::device_bytes(const bp_weight_info &info) {
    constexpr uint64_t kGranule = 64 << 10; // of allocations, with most drivers
    return plugin::is_streamed(info)
               ? 0
               : round_up(info.rows == 1 ? bp_weight_bytes(&info) : matrix_bytes(info), kGranule);
}

// The slots have the pieces and the scales of all the experts.
Weight::Weight(Weight &experts, uint32_t slot_count)
    : session_(experts.session_), info_(plugin::slots_info(experts.info_, slot_count)), source_{},
      experts_(&experts) {
    if (experts.info_.depth == 1) {
        vector_ = Buffer(session_.gpu(), bp_weight_bytes(&info_), Buffer::Place::kRefilled);
        return;
    }
    auto pieces = std::make_shared<std::vector<Piece>>(experts.measured_pieces());
    for (Piece &piece : *pieces) {
        const size_t bytes = piece_bytes(info_, piece) * slot_count;
        piece.strips =
            buffers_.emplace_back(session_.gpu(), bytes, Buffer::Place::kRefilled).address();
    }
    pieces_ = std::move(pieces);
}

// Strips that cannot be pinned still need no repacking.
bool Weight::borrow(const bp_loan &loan) noexcept {
    if (loan.layout != std::string_view(plugin::kStripLayout) ||
        !strips::strip_format(info_.type) || loan.size != matrix_bytes(info_)) {
        return false;
    }
    borrowed_ = static_cast<const std::byte *>(loan.data);
    const auto pin = [&] { pinned_ = Buffer(session_.gpu(), loan.data, loan.size); };
    const bp_host &host = session_.card().settings.host;
    if (bp_error error{};
        session_.card().hardware.imports_pages && plugin::guarded(&error, pin) != BP_OK) {
        host.log(&host, BP_LOG_DEBUG, error.message);
    }
    return true;
}

void Weight::fill(uint32_t slot, uint32_t expert) {
    if (experts_->info_.depth == 1) {
        const size_t bytes = sizeof(float) * info_.columns;
        const std::vector<float> &biases = experts_->host_copy();
        session_.uploads().update(vector_, slot * bytes, &biases[size_t{expert} * info_.columns],
                                  bytes);
        return;
    }
    for (size_t index = 0; index < buffers_.size(); ++index) {
        const Piece &piece = (*pieces_)[index];
        experts_->send(piece, expert, 1, buffers_[index], slot * piece_bytes(info_, piece));
    }
}

const std::vector<float> &Weight::host_copy() {
    if (host_copy_.empty()) {
        std::vector<float> elements(size_t{info_.columns} * info_.rows);
        plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
        host_copy_ = std::move(elements);
    }
    return host_copy_;
}

std::vector<float> Weight::read_vector() const {
    std::vector<float> elements(info_.columns);
    plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
    return elements;
}

VkDeviceAddress Weight::codebooks() const {
    return formats::format_of(info_.type).family == formats::Family::kCodebook
               ? session_.codebooks()
               : 0;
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

Weight::Expansion Weight::expansion() {
    if (!expansion_) {
        const plugin::ExpansionBounds used = plugin::expansion_bounds(info_, source_);
        expansion_ = {vector(), used.first / 8,
                      divide_up(std::max(used.end, used.first) - used.first, 8U)};
    }
    return *expansion_;
}

Weight::Pieces Weight::pieces() {
    if (pieces_) {
        return pieces_;
    }
    auto pieces = std::make_shared<std::vector<Piece>>(cut_pieces());
    for (Piece &piece : *pieces) {
        float bound = 0;
        const auto write = [&](size_t first_strip, size_t count, std::byte *to) {
            bound = std::max(bound, write_strips(piece, first_strip, count, to));
        };
        buffers_.push_back(session_.load(size_t{divide_up(piece.rows, kStripRows)} * info_.depth,
                                         strip_bytes(info_), write));
        piece.strips = buffers_.back().address();
        piece.scale = scale_for(info_.type, bound);
    }
    return pieces_ = std::move(pieces);
}

void Weight::place_at(VkDeviceAddress room) {
    auto pieces = std::make_shared<std::vector<Piece>>(measured_pieces());
    for (Piece &piece : *pieces) {
        piece.strips = std::exchange(room, room + piece_bytes(info_, piece) * info_.depth);
    }
    pieces_ = std::move(pieces);
}

void Weight::stream_to(const Buffer &room, size_t offset) {
    for (const Piece &piece : measured_) {
        send(piece, 0, info_.depth, room, offset);
        offset += piece_bytes(info_, piece) * info_.depth;
    }
}

const std::vector<Weight::Piece> &Weight::measured_pieces() {
    if (measured_.empty()) {
        std::vector<Piece> pieces = cut_pieces();
        for (Piece &piece : pieces) {
            const size_t count = size_t{divide_up(piece.rows, kStripRows)} * info_.depth;
            piece.scale = scale_for(info_.type, write_strips(piece, 0, count, nullptr));
        }
        measured_ = std::move(pieces);
    }
    return measured_;
}

// Queues the upload of a piece's rows of some experts.
void Weight::send(const Piece &piece, uint32_t first_expert, uint32_t count, const Buffer &target,
                  size_t to) {
    const size_t expert_strips = divide_up(piece.rows, kStripRows);
    if (pinned_.size() == 0) {
        session_.uploads().write(target, to, count * expert_strips, strip_bytes(info_),
                                 [&](size_t first, size_t strip_count, std::byte *staged) {
                                     write_strips(piece, first_expert * expert_strips + first,
                                                  strip_count, staged);
                                 });
        return;
    }
    const uint32_t adjacent = piece.rows == info_.rows ? count : 1;
    const size_t bytes = piece_bytes(info_, piece);
    for (uint32_t i = 0; i < count; i += adjacent) {
        session_.uploads().copy(pinned_, borrowed_offset(piece, (first_expert + i) * expert_strips),
                                target, to + i * bytes, adjacent * bytes);
    }
}

size_t Weight::borrowed_offset(const Piece &piece, size_t strip) const {
    const size_t expert_strips = divide_up(piece.rows, kStripRows);
    return strip_bytes(info_) * (strip / expert_strips * divide_up(info_.rows, kStripRows) +
                                 piece.first_row / kStripRows + strip % expert_strips);
}

std::vector<Weight::Piece> Weight::cut_pieces() const {
    const uint64_t widest_row =
        sizeof(float) * round_up(info_.columns, strips::kGroupColumns) * info_.depth;
    const uint64_t fitting_rows =
        std::min(session_.card().settings.largest_buffer / widest_row, kMostPieceRows);
    const auto piece_rows =
        static_cast<uint32_t>(std::max<uint64_t>(1, fitting_rows / kStripRows) * kStripRows);

    std::vector<Piece> pieces;
    for (uint32_t first = 0; first < info_.rows; first += piece_rows) {
        pieces.push_back({.first_row = first, .rows = std::min(piece_rows, info_.rows - first)});
    }
    return pieces;
}

float Weight::write_strips(const Piece &piece, size_t first_strip, size_t strip_count,
                           std::byte *to) const {
    float bound = 0;
    std::mutex mutex;
    session_.readers().share(strip_count, strip_bytes(info_), [&](size_t skipped, size_t share) {
        const float own = pack(piece, first_strip + skipped, share,
                               to ? to + skipped * strip_bytes(info_) : nullptr);
        const std::lock_guard lock(mutex);
        bound = std::max(bound, own);
    });
    return bound;
}

// Through a strip of our own, since the device's memory may be fast only when written in order.
float Weight::pack(const Piece &piece, size_t first_strip, size_t strip_count,
                   std::byte *to) const {
    const size_t row_bytes = bp_row_bytes(info_.type, info_.columns);
    const size_t expert_strips = divide_up(piece.rows, kStripRows);
    std::vector<std::byte> rows(row_bytes * kStripRows);
    std::vector<strips::Plane> strip(divide_up(strip_bytes(info_), sizeof(strips::Plane)));
    float bound = 0;
    for (size_t index = first_strip; index < first_strip + strip_count; ++index) {
        const std::byte *packed = reinterpret_cast<std::byte *>(strip.data());
        if (borrowed_) {
            packed = borrowed_ + borrowed_offset(piece, index);
        } else {
            const size_t row = piece.first_row + index % expert_strips * kStripRows;
            const auto count =
                static_cast<uint32_t>(std::min<size_t>(kStripRows, info_.rows - row));
            plugin::read_weight(source_, (index / expert_strips * info_.rows + row) * row_bytes,
                                count * row_bytes, rows.data());
            strips::strip_format(info_.type)
                ->pack(rows.data(), count, info_.columns,
                       reinterpret_cast<std::byte *>(strip.data()));
        }
        if (to) {
            std::memcpy(to + (index - first_strip) * strip_bytes(info_), packed,
                        strip_bytes(info_));
        }
        if (measured_.empty()) {
            bound = std::max(bound, strips::weight_bound(info_.type, {packed, strip_bytes(info_)}));
        }
    }
    return bound;
}

} // namespace backplane::vulkan
