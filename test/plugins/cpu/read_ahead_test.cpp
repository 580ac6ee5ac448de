#include "read_ahead.hpp"

#include <utility>

#include "testing.hpp"

namespace {

using backplane::cpu::ReadAhead;
constexpr size_t window = ReadAhead::kWindowBytes;

struct PlannedReads {
    using Ranges = std::vector<std::pair<size_t, size_t>>; // begins and ends in `weights`

    void add_phase(const Ranges &ranges) {
        for (const auto &[begin, end] : ranges) {
            reads.add(std::span(weights).subspan(begin, end - begin));
        }
        reads.end_phase();
    }

    // What a worker fetches in a wait that is long enough, with adjacent pieces joined.
    Ranges fetched_during(size_t phase) {
        reads.begin_phase(phase);
        Ranges ranges;
        for (auto piece = reads.next_piece(); !piece.empty(); piece = reads.next_piece()) {
            const auto begin = static_cast<size_t>(piece.data() - weights.data());
            if (ranges.empty() || ranges.back().second != begin) {
                ranges.emplace_back(begin, begin);
            }
            ranges.back().second += piece.size();
        }
        return ranges;
    }

    ReadAhead reads;
    std::vector<std::byte> weights = std::vector<std::byte>(4 * window);
};

TEST_CASE_METHOD(PlannedReads, "a waiting worker fetches what later phases read, once a step") {
    add_phase({{0, 1000}});
    add_phase({});
    add_phase({{5000, 6000}, {0, 0}, {2000, 2100}});
    add_phase({{9000, 9001}});
    for (int step = 0; step < 2; ++step) {
        CHECK(fetched_during(0) == Ranges{{5000, 6000}, {2000, 2100}, {9000, 9001}});
        for (size_t phase = 1; phase < 4; ++phase) {
            CHECK(fetched_during(phase).empty());
        }
    }
}

TEST_CASE_METHOD(PlannedReads, "a waiting worker stays a window ahead, and skips what has begun") {
    add_phase({});
    add_phase({{0, 100}});
    add_phase({{window, 3 * window}, {200, 300}});
    add_phase({{400, 500}});
    CHECK(fetched_during(0) == Ranges{{0, 100}, {window, 2 * window - 100}});
    CHECK(fetched_during(1) == Ranges{{2 * window - 100, 2 * window}});
    CHECK(fetched_during(2) == Ranges{{400, 500}});
}

} // namespace
