#include "weight.hpp"

#include <cmath>
#include <numeric>

#include "backplane/strips.hpp"
#include "backplane/updates.hpp"

namespace backplane::cuda {
namespace {

uint32_t tile_bytes(const bp_weight_info &info) {
    return cuda::tile_bytes(info.type, info.columns);
}

// Returns the tiles of one matrix of a stack.
uint32_t matrix_tiles(const bp_weight_info &info) {
    return divide_up(info.rows, kTileRows);
}

} // namespace

// Kernels may read tiles in twos, and so one past the end of a matrix that has an odd number.
size_t Weight::matrix_bytes(const bp_weight_info &info) {
    return size_t{tile_bytes(info)} * (matrix_tiles(info) * info.depth + matrix_tiles(info) % 2);
}

uint64_t Weight::device_bytes(const bp_weight_info &info) {
    if (plugin::is_streamed(info)) {
        return 0;
    }
    // The driver deals out large allocations in these units.
    constexpr size_t kGranule = 2 << 20;
    const size_t bytes = info.rows * info.depth == 1 ? bp_weight_bytes(&info) : matrix_bytes(info);
    return bytes > kGranule / 2 ? round_up(bytes, kGranule) : bytes;
}

void Weight::launch_loader(CUstream stream, const char *name, uint32_t blocks,
                           auto arguments) const {
    Kernel kernel = session_.card().kernel("weights", name);
    kernel.is_modern = false; // it must not start early, as it never waits
    session_.launch_on(stream, kernel, {{blocks, 1, 1}, kRowThreads}, arguments);
}

// The slots share the range of all the experts, which is measured in their room.
Weight::Weight(Weight &experts, uint32_t slot_count)
    : session_(experts.session_), info_(plugin::slots_info(experts.info_, slot_count)), source_{},
      experts_(&experts) {
    const Context::Scope scope(session_.context());
    if (experts.info_.depth == 1) {
        experts.vector();
        vector_ = session_.allocate_zeros(bp_weight_bytes(&info_));
    } else {
        tiles_ = session_.allocate_zeros(matrix_bytes(info_));
        experts.measure(tiles_.address(), slot_count);
        session_.lanes().follow_main();
    }
}

// Another card may have pinned the strips already, and has then done so for all.
bool Weight::borrow(const bp_loan &loan) noexcept {
    if (loan.layout != std::string_view(plugin::kStripLayout) || !takes_strips(info_.type)) {
        return false;
    }
    const Context::Scope scope(session_.context());
    void *data = const_cast<void *>(loan.data);
    const CUresult result =
        session_.driver().cuMemHostRegister(data, loan.size, CU_MEMHOSTREGISTER_PORTABLE);
    if (result == CUDA_SUCCESS) {
        pin_ = {data, {&session_.context(), session_.driver().cuMemHostUnregister}};
    } else if (result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) {
        return false;
    }
    strips_ = static_cast<const std::byte *>(loan.data);
    strip_bytes_ = loan.size / info_.depth / divide_up(info_.rows, strips::kStripRows);
    return true;
}

void Weight::fill(uint32_t slot, uint32_t expert) {
    const Context::Scope scope(session_.context());
    if (experts_->info_.depth == 1) {
        const size_t bytes = sizeof(float) * info_.columns;
        check(session_.driver().cuMemcpyDtoDAsync(vector_.address(slot * bytes),
                                                  experts_->vector_.address(expert * bytes), bytes,
                                                  session_.stream()),
              "copy an expert's biases");
    } else {
        const size_t bytes = size_t{tile_bytes(info_)} * matrix_tiles(info_);
        experts_->send(expert, 1, tiles_.address(slot * bytes), Pass::kScale);
    }
}

const float *Weight::vector() {
    if (vector_.size() == 0) {
        DeviceMemory memory(session_.context(), bp_weight_bytes(&info_));
        session_.lanes().next().read(memory.address(), source_, memory.size(), 0, 1);
        session_.lanes().join();
        vector_ = std::move(memory);
    }
    return vector_.pointer<float>();
}

float Weight::norm() const {
    if (experts_) {
        return experts_->norm();
    }
    std::vector<float> elements(bp_weight_bytes(&info_) / sizeof(float));
    plugin::read_weight(source_, 0, bp_weight_bytes(&info_), elements.data());
    return std::sqrt(std::inner_product(elements.begin(), elements.end(), elements.begin(), 0.0F));
}

Expansion Weight::expansion() {
    if (!expansion_) {
        const auto [first, end, row_norm] = plugin::expansion_bounds(info_, source_);
        expansion_ = {reinterpret_cast<const uint16_t *>(vector()), row_norm,
                      static_cast<uint16_t>(first), static_cast<uint16_t>(end)};
    }
    return *expansion_;
}

PackedMatrix Weight::matrix() {
    if (place_ == 0 && tiles_.size() == 0) {
        DeviceMemory tiles = session_.allocate_zeros(matrix_bytes(info_));
        range_ = DeviceMemory(); // of a load that has failed
        measure(tiles.address(), info_.depth);
        launch_pass(session_.stream(), Pass::kScale, tiles.address(),
                    matrix_tiles(info_) * info_.depth);
        tiles_ = std::move(tiles);
    }
    return {.tiles = reinterpret_cast<const std::byte *>(place_ != 0 ? place_ : tiles_.address()),
            .range = (experts_ ? experts_->range_ : range_).pointer<MatrixRange>(),
            .layout = layout_of(info_.type),
            .tile_bytes = tile_bytes(info_),
            .slab_bytes = static_cast<uint16_t>(slab_bytes(layout_of(info_.type))),
            // Where a row has one scale, kernels read its first block's for all.
            .scale_shift = static_cast<uint16_t>(
                info_.hints & BP_WEIGHT_ROW_SCALES ? kWholeRow : scale_shift(info_.type))};
}

void Weight::place_at(CUdeviceptr tiles) {
    place_ = tiles;
    measure(tiles, info_.depth);
}

void Weight::stream_to(CUdeviceptr tiles) {
    send(0, info_.depth, tiles, Pass::kScale);
}

size_t Weight::source_bytes(uint32_t rows) const {
    if (!strips_) {
        return rows * bp_row_bytes(info_.type, info_.columns);
    }
    return divide_up(rows, strips::kStripRows) * strip_bytes_;
}

// Finds the range, unless it is known. For that all matrices pass through `tiles`, which holds
// `room` of them. The last are left there, repacked and not yet scaled.
void Weight::measure(CUdeviceptr tiles, uint32_t room) {
    if (range_.size() != 0) {
        return;
    }
    range_ = session_.allocate_zeros(sizeof(MatrixRange));
    for (uint32_t first = 0; first < info_.depth; first += room) {
        session_.lanes().follow_main();
        send(first, std::min(room, info_.depth - first), tiles, Pass::kMeasure);
        session_.lanes().join();
    }
}

// Cuts some matrices into runs.
void Weight::send(uint32_t first_matrix, uint32_t count, CUdeviceptr tiles, Pass pass) {
    const auto fitting = [&](uint32_t rows) {
        return static_cast<uint32_t>(std::max<size_t>(1, Lanes::kRunBytes / source_bytes(rows)));
    };
    const uint32_t run_matrices = fitting(info_.rows);
    const uint32_t run_rows =
        run_matrices > 1 ? info_.rows : fitting(strips::kStripRows) * strips::kStripRows;
    for (uint32_t matrix = 0; matrix < count; matrix += run_matrices) {
        for (uint32_t row = 0; row < info_.rows; row += run_rows) {
            const size_t first_tile = size_t{matrix} * matrix_tiles(info_) + row / kTileRows;
            send({first_matrix + matrix, std::min(run_matrices, count - matrix), row,
                  std::min(run_rows, info_.rows - row)},
                 tiles + first_tile * tile_bytes(info_), pass);
        }
    }
}

// A run goes up as the host has it, and the card repacks it.
void Weight::send(const Run &run, CUdeviceptr tiles, Pass pass) {
    Lanes::Lane &lane = session_.lanes().next();
    const size_t row_bytes = bp_row_bytes(info_.type, info_.columns);
    const size_t bytes = run.matrices * source_bytes(run.rows);
    const DeviceMemory &landing = lane.landing(bytes);
    if (strips_) {
        lane.copy(landing.address(),
                  strips_ + run.first_matrix * source_bytes(info_.rows) +
                      source_bytes(run.first_row),
                  bytes);
    } else {
        lane.read(landing.address(), source_, row_bytes,
                  size_t{run.first_matrix} * info_.rows + run.first_row,
                  size_t{run.matrices} * run.rows);
    }

    const uint32_t tile_count = run.matrices * divide_up(run.rows, kTileRows);
    check(session_.driver().cuMemsetD8Async(tiles, 0, size_t{tile_count} * tile_bytes(info_),
                                            lane.stream()),
          "clear memory");
    const uint32_t threads = run.matrices *
                             (strips_ ? round_up(run.rows, strips::kStripRows) : run.rows) *
                             divide_up(info_.columns, 32U);
    launch_loader(lane.stream(), strips_ ? "repack_strips" : "repack",
                  divide_up(threads, kRowThreads),
                  RepackArguments{.source = landing.pointer(),
                                  .tiles = reinterpret_cast<std::byte *>(tiles),
                                  .type = info_.type,
                                  .matrices = run.matrices,
                                  .matrix_rows = run.rows,
                                  .columns = info_.columns,
                                  .row_bytes = static_cast<uint32_t>(row_bytes),
                                  .tile_bytes = tile_bytes(info_)});
    launch_pass(lane.stream(), pass, tiles, tile_count);
}

void Weight::launch_pass(CUstream stream, Pass pass, CUdeviceptr tiles, uint32_t tile_count) const {
    launch_loader(
        stream, pass == Pass::kMeasure ? "measure_rows" : "scale_rows", tile_count,
        RangeArguments{.tiles = reinterpret_cast<std::byte *>(tiles),
                       .range = range_.pointer<MatrixRange>(),
                       .layout = layout_of(info_.type),
                       .shape = {divide_up(info_.columns, kSlabColumns), scale_shift(info_.type)},
                       .tile_bytes = tile_bytes(info_)});
}

} // namespace backplane::cuda
