// A template comes with a downloaded model, so the time, memory and stack that it takes are
// limited.
#pragma once

#include <cstddef>
#include <cstdint>

namespace backplane::jinja {

constexpr size_t max_source_bytes = size_t{1} << 20;
constexpr size_t max_text_bytes = size_t{64} << 20; // of any string, and so of the output
constexpr uint32_t max_nesting = 128;               // of syntax, and of values
constexpr uint32_t max_evaluation_depth = 512;      // which macros that call themselves add to
constexpr uint64_t max_steps = 20'000'000;

// A step is one operation, one item of a list, or this many bytes read or written.
constexpr size_t bytes_per_step = 32;

// While it lives, its thread can spend only so many steps.
class Budget {
public:
    explicit Budget(uint64_t steps);
    ~Budget();
    Budget(const Budget &) = delete;
    Budget &operator=(const Budget &) = delete;
};

// Call these before the work. They throw when the budget is used up.
void spend(uint64_t steps = 1);
inline void spend_on_bytes(size_t bytes) {
    spend(1 + bytes / bytes_per_step);
}

void check_nesting(uint32_t depth, uint32_t limit = max_nesting);

// One level of a recursion.
class Descent {
public:
    explicit Descent(uint32_t &depth, uint32_t limit = max_nesting) : depth_(depth) {
        check_nesting(depth_ + 1, limit);
        ++depth_;
    }
    ~Descent() { --depth_; }
    Descent(const Descent &) = delete;
    Descent &operator=(const Descent &) = delete;

private:
    uint32_t &depth_;
};

} // namespace backplane::jinja
