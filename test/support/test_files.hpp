// Where tests find their files, and where they put new ones.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "test_system.hpp"

namespace backplane::test {

bool has_test_data();

// data_path("models/stories260K-f32.gguf")
Path data_path(std::string_view relative);

// build_path("bin/host"), with the name made native
Path build_path(std::string_view relative);

// plugin_path("cpu-avx2")
Path plugin_path(std::string_view name);

std::string read_file(const std::filesystem::path &path);

// Makes the folders that lead to `path`, too.
void write_file(const std::filesystem::path &path, std::string_view bytes);

// Keeps an input in the build folder, for the fuzzer of this name to start from.
void keep_fuzz_seed(std::string_view fuzzer, std::string_view bytes);

// A new, empty folder that is removed with all that it holds.
class TemporaryDirectory {
public:
    TemporaryDirectory() = default;
    ~TemporaryDirectory();
    TemporaryDirectory(const TemporaryDirectory &) = delete;
    TemporaryDirectory &operator=(const TemporaryDirectory &) = delete;

    const Path &path() const { return path_; }
    Path operator/(std::string_view name) const { return path_ / name; }

private:
    Path path_ = make_temporary_directory();
};

} // namespace backplane::test
