// What one worker will read of the weights in a step, in order. While it waits for the others, it
// brings the start of its coming phases into its cache, or memory would idle at every meeting.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace backplane::cpu {

class alignas(64) ReadAhead {
public:
    // How far it reads beyond the current phase. This much fits any core's L2 cache.
    static constexpr size_t kWindowBytes = 256 << 10;

    // So few lines that the worker soon looks again whether it may go on.
    static constexpr size_t kPieceBytes = 512;

    // The plan is made once, phase by phase.
    void add(std::span<const std::byte> bytes);
    void end_phase();

    // A step begins its phases in order, from 0.
    void begin_phase(size_t phase);

    // Empty once the window is full.
    std::span<const std::byte> next_piece();

private:
    struct Run {
        std::span<const std::byte> bytes;
        size_t start; // the planned bytes before it
    };

    std::vector<Run> runs_;
    std::vector<size_t> phase_ends_; // in planned bytes
    size_t planned_ = 0;

    size_t run_ = 0; // at or before the one that holds position_
    size_t position_ = 0;
    size_t limit_ = 0;
};

} // namespace backplane::cpu
