// A weight is uploaded when a program first shows how it is used, in the form that this use needs.
#pragma once

#include <optional>

#include "backplane/offloading.hpp"
#include "kernel_arguments.hpp"
#include "session.hpp"

namespace backplane::cuda {

class Weight {
public:
    Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source)
        : session_(session), info_(info), source_(source) {}
    ~Weight() { session_.drain(); }
    Weight(const Weight &) = delete;
    Weight &operator=(const Weight &) = delete;

    // These three serve backplane/offload.h.
    Weight(Weight &experts, uint32_t slot_count);
    bool borrow(const bp_loan &loan) noexcept;
    void fill(uint32_t slot, uint32_t expert);

    const bp_weight_info &info() const { return info_; }

    // All that follow are called inside a Scope. Matmuls and embeddings share the one matrix.
    const float *vector();
    PackedMatrix matrix();

    // Returns the Euclidean norm of all its elements, which are f32.
    float norm() const;

    // Returns a matrix of F16 as the B of a low-rank update.
    Expansion expansion();

    // A streamed matrix has no memory of its own. After the first call, matrix() names these
    // matrix_bytes() of the caller's, and the second queues an upload into such room on the lanes.
    void place_at(CUdeviceptr tiles);
    void stream_to(CUdeviceptr tiles);

    static size_t matrix_bytes(const bp_weight_info &info);
    static uint64_t device_bytes(const bp_weight_info &info);

private:
    // Some whole matrices of the stack, or some rows of one.
    struct Run {
        uint32_t first_matrix;
        uint32_t matrices;
        uint32_t first_row;
        uint32_t rows; // of each
    };

    // What follows the repacking of a run.
    enum class Pass { kMeasure, kScale };

    size_t source_bytes(uint32_t rows) const;
    void measure(CUdeviceptr tiles, uint32_t room);
    void send(uint32_t first_matrix, uint32_t count, CUdeviceptr tiles, Pass pass);
    void send(const Run &run, CUdeviceptr tiles, Pass pass);
    void launch_pass(CUstream stream, Pass pass, CUdeviceptr tiles, uint32_t tile_count) const;
    void launch_loader(CUstream stream, const char *name, uint32_t blocks, auto arguments) const;

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    Weight *experts_ = nullptr;         // for which this one has slots
    const std::byte *strips_ = nullptr; // borrowed and pinned, to upload in place of the source
    size_t strip_bytes_ = 0;
    Owned<void *> pin_;
    DeviceMemory vector_;
    DeviceMemory tiles_;
    CUdeviceptr place_ = 0; // of a streamed matrix
    DeviceMemory range_;
    std::optional<Expansion> expansion_;
};

} // namespace backplane::cuda
