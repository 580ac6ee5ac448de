#include "weight.hpp"

#include <algorithm>
#include <mutex>

#include "backplane/adapter.hpp"
#include "backplane/decode.h"
#include "system.hpp"

namespace backplane::cpu {
namespace {

// Few enough calls to be cheap, and still in the L2 cache when it is repacked.
constexpr size_t kReadBytes = 256 << 10;

const StripFormat &known_strip_format(bp_type type) {
    if (const StripFormat *format = strip_format(type)) {
        return *format;
    }
    throw plugin::Failure(BP_UNSUPPORTED, "unknown weight type " + std::to_string(type));
}

size_t strip_bytes_of(const bp_weight_info &info) {
    const StripFormat &format = known_strip_format(info.type);
    return size_t{info.columns} / format.block_columns * format.block_bytes;
}

// Calls read(index, worker) for each index below `count` on all threads, and passes a failure on.
template <class Read>
void share_reads(Session &session, uint32_t count, Read read) {
    std::mutex failure_mutex;
    std::exception_ptr failure;
    session.pool.run([&](Worker &worker) {
        worker.share(count, [&](uint32_t index) {
            try {
                read(index, worker.index());
            } catch (...) {
                const std::lock_guard lock(failure_mutex);
                failure = std::current_exception();
            }
        });
    });
    if (failure) {
        std::rethrow_exception(failure);
    }
}

} // namespace

Weight::Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source)
    : session_(session), info_(info), source_(source), format_(known_strip_format(info.type)),
      kernels_(session.kernels.matrix(info.type)),
      row_bytes_(bp_row_bytes(info.type, info.columns)), strip_bytes_(strip_bytes_of(info)) {}

uint64_t Weight::resident_bytes(const bp_weight_info &info) {
    if (info.rows == 1 && info.depth == 1) {
        return bp_weight_bytes(&info);
    }
    if (info.hints & BP_WEIGHT_KEEP_IN_PLACE) {
        return 0;
    }
    return strip_bytes_of(info) * divide_up(info.rows, kStripRows) * info.depth;
}

const float *Weight::vector() {
    if (vector_.empty()) {
        std::vector<float> elements(round_up(info_.columns * info_.rows, kStripRows));
        plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
        vector_ = std::move(elements);
    }
    return vector_.data();
}

void Weight::load_strips() {
    if (has_floats()) {
        load_rows();
        return;
    }
    if (strips_.size() != 0 || stays_in_file()) {
        return;
    }
    const uint32_t all_strips = strip_count() * info_.depth;
    Memory strips(strip_bytes_ * all_strips, Memory::Use::kWhole);
    const size_t source_bytes = row_bytes_ * kStripRows;
    const auto strips_per_read = static_cast<uint32_t>(divide_up(kReadBytes, source_bytes));
    session_.reserve_worker_scratch(strips_per_read * source_bytes);

    const auto load_run = [&](uint32_t first, std::byte *buffer) {
        const uint32_t end = std::min(first + strips_per_read, all_strips);
        const uint64_t offset = file_offset(first);
        plugin::read_weight(source_, offset, file_offset(end) - offset, buffer);
        for (uint32_t strip = first; strip < end; ++strip) {
            format_.pack(buffer + (file_offset(strip) - offset), rows_in(strip), info_.columns,
                         strips.data() + strip * strip_bytes_);
        }
    };

    share_reads(session_, divide_up(all_strips, strips_per_read),
                [&](uint32_t run, uint32_t worker) {
                    load_run(run * strips_per_read, session_.worker_scratch[worker].data());
                });
    strips_ = std::move(strips);
    rows_ = {};
}

// A matrix's last strip of floats may lack rows.
bool Weight::is_resident(uint32_t strip) const {
    return has_floats() ? rows_in(strip) == kStripRows : strips_.size() != 0;
}

std::span<const std::byte> Weight::resident_strip(uint32_t strip) const {
    if (!is_resident(strip)) {
        return {};
    }
    return {has_floats() ? file_rows() + file_offset(strip) : strips_.data() + strip * strip_bytes_,
            strip_bytes_};
}

const std::byte *Weight::strip_at(uint32_t strip, std::byte *scratch) const {
    if (is_resident(strip)) {
        return resident_strip(strip).data();
    }
    const std::byte *rows = file_rows() + file_offset(strip);
    if (has_floats()) {
        std::fill(std::copy_n(rows, rows_in(strip) * row_bytes_, scratch), scratch + strip_bytes_,
                  std::byte{});
    } else {
        // Packing goes through all rows at once, and memory is several times as fast in order.
        const volatile std::byte *in_order = rows;
        for (size_t at = 0, end = rows_in(strip) * row_bytes_; at < end; at += kCacheLine) {
            [[maybe_unused]] const std::byte read = in_order[at];
        }
        format_.pack(rows, rows_in(strip), info_.columns, scratch);
    }
    return scratch;
}

void Weight::multiply(uint32_t strip, const Activations &in, StripSums *sums,
                      std::byte *scratch) const {
    if (in.shorts) {
        session_.kernels.shorts->multiply(info_.type, strip_at(strip, scratch), in, sums);
    } else {
        kernels_.multiply(strip_at(strip, scratch), in, sums);
    }
}

void Weight::multiply(StripRange run, const TileActivations &in, StripSums *sums,
                      std::byte *scratch) const {
    const uint32_t end = run.first + run.count;
    const uint32_t at_once = is_resident(end - 1) ? run.count : 1;
    for (uint32_t strip = run.first; strip < end; strip += at_once) {
        session_.kernels.tiles->multiply(
            {info_.type, strip_at(strip, scratch), strip_bytes_, at_once}, in, sums);
        sums += whole_tiles(in.tokens);
    }
}

void Weight::request_expert(uint32_t expert) const {
    request_pages(file_rows() + file_offset(expert * strip_count()), info_.rows * row_bytes_);
}

void Weight::load_rows() {
    if (strips_.size() == 0 && !file_rows()) {
        Memory rows(bp_weight_bytes(&info_), Memory::Use::kWhole);
        const size_t run_bytes = round_up(kReadBytes, row_bytes_);
        const auto count = static_cast<uint32_t>(divide_up(rows.size(), run_bytes));
        share_reads(session_, count, [&](size_t index, uint32_t /*worker*/) {
            const size_t offset = index * run_bytes;
            plugin::read_weight(source_, offset, std::min(run_bytes, rows.size() - offset),
                                rows.data() + offset);
        });
        rows_ = std::move(rows);
    }
}

void Weight::decode_row(uint32_t row, float *out) const {
    if (strips_.size() != 0) {
        kernels_.decode_row(strips_.data() + row / kStripRows * strip_bytes_, row % kStripRows,
                            info_.columns, out);
    } else {
        bp_decode(info_.type, file_rows() + row * row_bytes_, info_.columns, out);
    }
}

uint64_t Weight::file_offset(uint32_t strip) const {
    const uint64_t expert = strip / strip_count();
    return (expert * info_.rows + uint64_t{strip % strip_count()} * kStripRows) * row_bytes_;
}

uint32_t Weight::rows_in(uint32_t strip) const {
    return std::min(kStripRows, info_.rows - strip % strip_count() * kStripRows);
}

const std::byte *Weight::file_rows() const {
    return source_.mapping ? static_cast<const std::byte *>(source_.mapping) : rows_.data();
}

} // namespace backplane::cpu
