#include "weight.hpp"

namespace backplane::cuda {
namespace {

uint32_t tile_bytes(const bp_weight_info &info) {
    const SlabSize size = slab_size(info.type);
    const uint32_t slab_count = divide_up(info.columns, kSlabColumns);
    return round_up(slab_count * size.own + slab_count / 2 * size.shared, 128U);
}

size_t matrix_bytes(const bp_weight_info &info) {
    return size_t{tile_bytes(info)} * divide_up(info.rows, kTileRows);
}

} // namespace

uint64_t Weight::device_bytes(const bp_weight_info &info) {
    // The driver deals out large allocations in these units.
    constexpr size_t kGranule = 2 << 20;
    const size_t bytes = info.rows == 1 ? bp_weight_bytes(&info) : matrix_bytes(info);
    return bytes > kGranule / 2 ? round_up(bytes, kGranule) : bytes;
}

const float *Weight::vector() {
    if (vector_.size() == 0) {
        DeviceMemory memory(session_.context(), bp_weight_bytes(&info_));
        upload(memory.address(), 0, memory.size());
        vector_ = std::move(memory);
    }
    return vector_.pointer<float>();
}

PackedMatrix Weight::matrix() {
    if (tiles_.size() == 0) {
        tiles_ = load_tiles();
    }
    return {.tiles = tiles_.pointer(), .type = info_.type, .tile_bytes = tile_bytes(info_)};
}

void Weight::upload(CUdeviceptr to, uint64_t offset, size_t bytes) {
    session_.upload(to, bytes,
                    [&](void *buffer) { plugin::read_weight(source_, offset, bytes, buffer); });
}

// Runs of rows go up as the file has them, and the card repacks them.
DeviceMemory Weight::load_tiles() {
    Kernel repack = session_.card().kernel("weights", "repack");
    repack.is_modern = false; // it must not start early, as it never waits

    const size_t row_bytes = bp_row_bytes(info_.type, info_.columns);
    const auto run_rows =
        static_cast<uint32_t>(std::max<size_t>(1, Session::kUploadBytes / (row_bytes * kTileRows))) *
        kTileRows;
    session_.reserve_scratch(std::max(Session::kUploadBytes, run_rows * row_bytes));
    DeviceMemory tiles = session_.allocate_zeros(matrix_bytes(info_));

    for (uint32_t first = 0; first < info_.rows; first += run_rows) {
        const uint32_t rows = std::min(run_rows, info_.rows - first);
        upload(session_.scratch().address(), first * row_bytes, rows * row_bytes);
        session_.launch(
            repack, {{divide_up(rows * divide_up(info_.columns, 32U), kRowThreads), 1, 1}, kRowThreads},
            RepackArguments{.source = session_.scratch().pointer(),
                            .tiles = tiles.pointer(size_t{first / kTileRows} * tile_bytes(info_)),
                            .type = info_.type,
                            .rows = rows,
                            .columns = info_.columns,
                            .row_bytes = static_cast<uint32_t>(row_bytes),
                            .tile_bytes = tile_bytes(info_)});
    }
    return tiles;
}

} // namespace backplane::cuda
