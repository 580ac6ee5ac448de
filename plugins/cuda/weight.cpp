#include "weight.hpp"

#include <cmath>
#include <numeric>

namespace backplane::cuda {
namespace {

uint32_t tile_bytes(const bp_weight_info &info) {
    return cuda::tile_bytes(info.type, info.columns);
}

uint32_t tile_count(const bp_weight_info &info) {
    return divide_up(info.rows, kTileRows) * info.depth;
}

} // namespace

// Kernels may read tiles in twos, and so one past the end of a matrix that has an odd number.
size_t Weight::matrix_bytes(const bp_weight_info &info) {
    return size_t{tile_bytes(info)} * (tile_count(info) + divide_up(info.rows, kTileRows) % 2);
}

uint64_t Weight::device_bytes(const bp_weight_info &info) {
    if (is_streamed(info)) {
        return 0;
    }
    // The driver deals out large allocations in these units.
    constexpr size_t kGranule = 2 << 20;
    const size_t bytes = info.rows * info.depth == 1 ? bp_weight_bytes(&info) : matrix_bytes(info);
    return bytes > kGranule / 2 ? round_up(bytes, kGranule) : bytes;
}

const float *Weight::vector() {
    if (vector_.size() == 0) {
        DeviceMemory memory(session_.context(), bp_weight_bytes(&info_));
        session_.upload(memory.address(), source_, memory.size(), 0, 1);
        vector_ = std::move(memory);
    }
    return vector_.pointer<float>();
}

float Weight::norm() const {
    std::vector<float> elements(bp_weight_bytes(&info_) / sizeof(float));
    plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
    return std::sqrt(std::inner_product(elements.begin(), elements.end(), elements.begin(), 0.0F));
}

PackedMatrix Weight::matrix() {
    if (tiles_.size() == 0) {
        DeviceMemory tiles(session_.context(), matrix_bytes(info_));
        load_into(tiles.address());
        tiles_ = std::move(tiles);
    }
    return packed_at(tiles_.address());
}

PackedMatrix Weight::packed_at(CUdeviceptr tiles) const {
    return {.tiles = reinterpret_cast<const std::byte *>(tiles),
            .range = range_.pointer<MatrixRange>(),
            .layout = layout_of(info_.type),
            .tile_bytes = tile_bytes(info_),
            .slab_bytes = static_cast<uint16_t>(slab_bytes(layout_of(info_.type))),
            // Where a row has one scale, kernels read its first block's for all.
            .scale_shift = static_cast<uint16_t>(
                info_.hints & BP_WEIGHT_ROW_SCALES ? kWholeRow : scale_shift(info_.type))};
}

void Weight::launch_loader(const char *name, uint32_t blocks, auto arguments) const {
    Kernel kernel = session_.card().kernel("weights", name);
    kernel.is_modern = false; // it must not start early, as it never waits
    session_.launch(kernel, {{blocks, 1, 1}, kRowThreads}, arguments);
}

// Runs of rows go up as the file has them, and the card repacks them.
PackedMatrix Weight::load_into(CUdeviceptr tiles) {
    const size_t row_bytes = bp_row_bytes(info_.type, info_.columns);
    const auto run_rows =
        static_cast<uint32_t>(std::max<size_t>(1, Session::kUploadBytes / row_bytes));
    const uint32_t all_rows = info_.rows * info_.depth;
    const DeviceMemory &landing = session_.landing(run_rows * row_bytes);
    check(session_.driver().cuMemsetD8Async(tiles, 0, matrix_bytes(info_), session_.stream()),
          "clear memory");

    for (uint32_t first = 0; first < all_rows; first += run_rows) {
        const uint32_t rows = std::min(run_rows, all_rows - first);
        session_.upload(landing.address(), source_, row_bytes, first, rows);
        launch_loader("repack", divide_up(rows * divide_up(info_.columns, 32U), kRowThreads),
                      RepackArguments{.source = landing.pointer(),
                                      .tiles = reinterpret_cast<std::byte *>(tiles),
                                      .type = info_.type,
                                      .first_row = first,
                                      .rows = rows,
                                      .matrix_rows = info_.rows,
                                      .columns = info_.columns,
                                      .row_bytes = static_cast<uint32_t>(row_bytes),
                                      .tile_bytes = tile_bytes(info_)});
    }

    if (range_.size() == 0) {
        range_ = session_.allocate_zeros(sizeof(MatrixRange));
    }
    for (const char *kernel : {"measure_rows", "scale_rows"}) {
        launch_loader(kernel, tile_count(info_),
                      RangeArguments{.tiles = reinterpret_cast<std::byte *>(tiles),
                                     .range = range_.pointer<MatrixRange>(),
                                     .layout = layout_of(info_.type),
                                     .shape = {divide_up(info_.columns, kSlabColumns),
                                               scale_shift(info_.type)},
                                     .tile_bytes = tile_bytes(info_)});
    }
    return packed_at(tiles);
}

} // namespace backplane::cuda
