// A weight is uploaded when a program first shows how it is used, in the form that this use needs.
#pragma once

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

    // Both are called inside a Scope. Products and embeddings share the one matrix.
    const float *vector();
    PackedMatrix matrix();

    static uint64_t device_bytes(const bp_weight_info &info);

private:
    void upload(CUdeviceptr to, uint64_t offset, size_t bytes);
    DeviceMemory load_tiles();

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    DeviceMemory vector_;
    DeviceMemory tiles_;
};

} // namespace backplane::cuda
