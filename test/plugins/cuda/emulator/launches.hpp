// Runs the CUDA plugin's kernels on the CPU, as a card of compute capability 8.0 would.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

struct Index {
    uint32_t x;
    uint32_t y;
    uint32_t z;
};

struct Shape {
    Index grid;
    uint32_t threads;
    uint32_t shared_bytes;
};

using Launch = std::function<void()>;

// It keeps a copy of the arguments.
Launch make_launch(const std::string &kernel, const void *arguments, const Shape &shape);

// For each kernel: from its arguments, what every thread of a launch does.
using Binder = std::function<void()> (*)(const void *arguments);
bool add_kernel(const char *name, Binder binder);

} // namespace emulator
