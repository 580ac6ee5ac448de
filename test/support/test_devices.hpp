// The devices that the engine's tests run on. All compute with cpu-baseline's kernels.
#pragma once

#include "registry.hpp"
#include "test_files.hpp"

namespace backplane::test {

struct TestDevices {
    std::vector<Device> cpu() const { return choose_devices(registry, "none"); }

    // One GPU for each size, then the CPU.
    std::vector<Device> gpus(const std::vector<uint64_t> &mebibytes = {1024}) const {
        auto devices = choose_devices(registry, mebibytes.size() == 1 ? "mock0" : "mock0,mock1");
        for (size_t index = 0; index < mebibytes.size(); ++index) {
            devices.at(index).info.memory_free = mebibytes[index] << 20;
        }
        return devices;
    }

    Registry registry{Settings(),
                      {.files = {plugin_path("cpu-baseline"), build_path("test/lib/mock-gpu.so")},
                       .scan_directories = false}};
};

} // namespace backplane::test
