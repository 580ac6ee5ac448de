// Random numbers that are the same on every machine: SplitMix64.
#pragma once

#include <cstdint>
#include <string_view>

namespace backplane::test {

// A stream of its own for each name, so that adding a tensor changes no other.
class SeededRandom {
public:
    SeededRandom(uint64_t seed, std::string_view name) : state_(seed) {
        for (const char letter : name) {
            state_ = next() + static_cast<unsigned char>(letter);
        }
    }

    uint64_t next() {
        uint64_t mixed = state_ += step;
        mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
        return mixed ^ mixed >> 31;
    }

    // From -1 to below 1.
    double uniform() { return static_cast<double>(next() >> 40) / (1 << 23) - 1; }

    void skip(uint64_t count) { state_ += count * step; }

private:
    static constexpr uint64_t step = 0x9e3779b97f4a7c15;

    uint64_t state_;
};

} // namespace backplane::test
