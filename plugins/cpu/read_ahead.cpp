#include "read_ahead.hpp"

#include <algorithm>

namespace backplane::cpu {

// No window reaches further into a phase than its own size, so the plan leaves out the rest.
void ReadAhead::add(std::span<const std::byte> bytes) {
    const size_t phase_start = phase_ends_.empty() ? 0 : phase_ends_.back();
    if (!bytes.empty() && planned_ - phase_start < kWindowBytes) {
        runs_.push_back({bytes, planned_});
        planned_ += bytes.size();
    }
}

void ReadAhead::end_phase() {
    phase_ends_.push_back(planned_);
}

void ReadAhead::begin_phase(size_t phase) {
    if (phase == 0) {
        run_ = 0;
        position_ = 0;
    }
    position_ = std::max(position_, phase_ends_[phase]);
    limit_ = std::min(phase_ends_[phase] + kWindowBytes, planned_);
}

std::span<const std::byte> ReadAhead::next_piece() {
    if (position_ >= limit_) {
        return {};
    }
    while (position_ >= runs_[run_].start + runs_[run_].bytes.size()) {
        ++run_;
    }
    const std::span<const std::byte> rest =
        runs_[run_].bytes.subspan(position_ - runs_[run_].start);
    const size_t size = std::min({rest.size(), kPieceBytes, limit_ - position_});
    position_ += size;
    return rest.first(size);
}

} // namespace backplane::cpu
