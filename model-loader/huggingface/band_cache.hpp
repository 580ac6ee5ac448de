// Serves a matrix that is cheap to compute only in bands of many rows, such as one that its file
// has transposed, to readers that take a few rows at a time.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "tensor_views.hpp"

namespace backplane {

// All the matrices of a model share one. It forgets a band once its last row was read, and holds
// no more bands than there are processors.
class BandCache : public std::enable_shared_from_this<BandCache> {
public:
    static constexpr uint64_t band_rows = 512;

    // Has `matrix` read through `read_band`, which gets whole bands, or the rest of the last one.
    Tensor view(Tensor matrix, ReadUnits read_band);

private:
    struct Band {
        uint64_t matrix = 0;
        uint64_t first_row = 0;
        std::mutex mutex;
        std::vector<std::byte> bytes; // empty until the first reader has filled them
    };

    std::shared_ptr<Band> take(uint64_t matrix, uint64_t first_row, bool is_last_use);

    uint64_t matrix_count_ = 0;
    std::mutex mutex_;
    std::deque<std::shared_ptr<Band>> bands_; // the oldest first
};

} // namespace backplane
