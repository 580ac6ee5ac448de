// What an emulated thread knows of its place, and how it meets the others.
#pragma once

#include <cstddef>

#include "launches.hpp"

extern emulator::Index threadIdx;
extern emulator::Index blockIdx;
extern emulator::Index blockDim;
extern emulator::Index gridDim;
extern std::byte *shared_memory;

namespace emulator {

constexpr uint32_t kLanes = 32;

struct Exchange {
    uint32_t words[kLanes][8];

    // Of a product of matrices, which the first lane to go on works out for all.
    bool has_product;
    float product[16][8];
};

// Waits until each lane of the warp has given its bytes.
Exchange &exchange(const void *bytes, size_t size);

// Waits for the whole block, and returns whether any thread said yes.
bool vote(bool yes);

} // namespace emulator
