// Where tests find their files, and where they put new ones.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace backplane::test {

bool has_test_data();

// data_path("models/stories260K-f32.gguf")
std::filesystem::path data_path(std::string_view relative);

// build_path("bin/host")
std::filesystem::path build_path(std::string_view relative);

// plugin_path("cpu-avx2")
std::filesystem::path plugin_path(std::string_view name);

std::string read_file(const std::filesystem::path &path);

// Makes the folders that lead to `path`, too.
void write_file(const std::filesystem::path &path, std::string_view bytes);

// Keeps an input in the build folder, for the fuzzer of this name to start from.
void keep_fuzz_seed(std::string_view fuzzer, std::string_view bytes);

// A new, empty folder that is removed with all that it holds.
class TemporaryDirectory {
public:
    TemporaryDirectory();
    ~TemporaryDirectory();
    TemporaryDirectory(const TemporaryDirectory &) = delete;
    TemporaryDirectory &operator=(const TemporaryDirectory &) = delete;

    const std::filesystem::path &path() const { return path_; }
    std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

private:
    std::filesystem::path path_;
};

} // namespace backplane::test
