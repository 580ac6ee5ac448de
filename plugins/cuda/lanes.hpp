// The streams on which weights go up to the card, beside a session's own. Runs of rows take turns
// on them, so that the bus copies one while the card repacks another.
#pragma once

#include <array>

#include "backplane/staging.hpp"
#include "context.hpp"

namespace backplane::cuda {

// Its methods are called inside a Scope of its context.
class Lanes {
public:
    static constexpr size_t kCount = 3;
    static constexpr size_t kRunBytes = 16 << 20; // of a run, about

    // A point in the work of all lanes.
    using Mark = std::array<Owned<CUevent>, kCount>;

    class Lane {
    public:
        Lane(const Context &context, const plugin::Readers &readers);

        CUstream stream() const { return stream_.get(); }

        // Returns room on the card for rows that are yet to be repacked.
        const DeviceMemory &landing(size_t bytes);

        // Both queue a copy: from pinned memory, or of some rows of a weight through a pinned
        // buffer.
        void copy(CUdeviceptr to, const void *from, size_t bytes) const;
        void read(CUdeviceptr to, const bp_weight_source &source, size_t row_bytes,
                  size_t first_row, size_t rows);

    private:
        const Context &context_;
        const plugin::Readers &readers_;
        Owned<CUstream> stream_;
        DeviceMemory landing_;
        PinnedMemory staging_;
        Owned<CUevent> staged_; // once the staging buffer is free again
    };

    // `main` is the session's stream.
    Lanes(const Context &context, CUstream main, const bp_session_options &options);

    Lane &next() { return lanes_[turns_++ % kCount]; }

    // Later work on the lanes waits for all that the session's stream has queued.
    void follow_main() const;

    // Later work on the session's stream waits for a mark, or for all that the lanes have queued.
    void set(Mark &mark) const;
    void await(const Mark &mark) const;
    void join();

    void drain() const noexcept;

private:
    const Context &context_;
    CUstream main_;
    plugin::Readers readers_;
    std::vector<Lane> lanes_;
    size_t turns_ = 0;
    Owned<CUevent> main_reached_;
    Mark joined_;
};

} // namespace backplane::cuda
