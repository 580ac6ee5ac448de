// A weight is uploaded when a program first shows how it is used, in the form that this use needs.
#pragma once

#include "backplane/streaming.h"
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

    const bp_weight_info &info() const { return info_; }

    // Both are called inside a Scope. Matmuls and embeddings share the one matrix.
    const float *vector();
    PackedMatrix matrix();

    // Returns the Euclidean norm of all its elements, which are f32.
    float norm() const;

    // Queues the upload of the matrix into matrix_bytes() of the caller's.
    PackedMatrix load_into(CUdeviceptr tiles);

    static bool is_streamed(const bp_weight_info &info) { return info.hints & BP_WEIGHT_STREAM; }
    static size_t matrix_bytes(const bp_weight_info &info);
    static uint64_t device_bytes(const bp_weight_info &info);

private:
    PackedMatrix packed_at(CUdeviceptr tiles) const;
    void launch_loader(const char *name, uint32_t blocks, auto arguments) const;

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    DeviceMemory vector_;
    DeviceMemory tiles_;
    DeviceMemory range_;
};

} // namespace backplane::cuda
