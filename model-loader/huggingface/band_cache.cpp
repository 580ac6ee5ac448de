#include "band_cache.hpp"

#include <algorithm>
#include <thread>

namespace backplane {

Tensor BandCache::view(Tensor matrix, ReadUnits read_band) {
    const uint64_t row_size = bp_row_bytes(matrix.type, matrix.shape[0]);
    const auto read = [cache = shared_from_this(), id = matrix_count_++, rows = matrix.shape[1],
                       row_size, read_band = std::move(read_band)](uint64_t first, uint64_t count,
                                                                   std::byte *out) {
        for (const uint64_t end = first + count; first < end;) {
            const uint64_t top = first - first % band_rows;
            const uint64_t bottom = std::min(top + band_rows, rows);
            const std::shared_ptr<Band> band = cache->take(id, top, end >= bottom);
            if (const std::scoped_lock lock(band->mutex); band->bytes.empty()) {
                std::vector<std::byte> bytes((bottom - top) * row_size);
                read_band(top, bottom - top, bytes.data());
                band->bytes = std::move(bytes);
            }
            const uint64_t run = std::min(end, bottom) - first;
            out = std::copy_n(&band->bytes[(first - top) * row_size], run * row_size, out);
            first += run;
        }
    };
    return computed(std::move(matrix), row_size, read);
}

std::shared_ptr<BandCache::Band> BandCache::take(uint64_t matrix, uint64_t first_row,
                                                 bool is_last_use) {
    static const size_t capacity = std::max(std::thread::hardware_concurrency(), 2U);
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(bands_, [&](const std::shared_ptr<Band> &band) {
        return band->matrix == matrix && band->first_row == first_row;
    });
    std::shared_ptr<Band> band;
    if (found != bands_.end()) {
        band = *found;
        bands_.erase(found);
    } else {
        band = std::make_shared<Band>();
        band->matrix = matrix;
        band->first_row = first_row;
    }
    if (!is_last_use) {
        bands_.push_back(band);
    }
    if (bands_.size() > capacity) {
        bands_.pop_front();
    }
    return band;
}

} // namespace backplane
