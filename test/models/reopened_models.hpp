// A fixture that takes models through GGUF files, so that they meet the loader's repairs.
#pragma once

#include "test_devices.hpp"
#include "test_files.hpp"
#include "tiny_model.hpp"

namespace backplane::test {

struct ReopenedModels : TestDevices {
    Model reopened(const Model &model) {
        const Path path = directory / (std::to_string(++file_count) + ".gguf");
        write_gguf(model, path);
        return load_model(path);
    }

    TemporaryDirectory directory;
    int file_count = 0;
};

} // namespace backplane::test
