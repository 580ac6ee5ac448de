#include "test_files.hpp"

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

namespace backplane::test {

namespace fs = std::filesystem;

bool has_test_data() {
    return fs::is_directory(BACKPLANE_TEST_DATA);
}

Path data_path(std::string_view relative) {
    return fs::absolute(fs::path(BACKPLANE_TEST_DATA) / relative);
}

Path build_path(std::string_view relative) {
    return fs::absolute(fs::path(BACKPLANE_BUILD_DIRECTORY) / native_name(relative));
}

Path plugin_path(std::string_view name) {
    return build_path("lib/backplane/plugins/" + std::string(name) + ".so");
}

std::string read_file(const fs::path &path) {
    const std::ifstream file(path, std::ios::binary);
    if (!file) {
        throw std::system_error(errno, std::generic_category(), "cannot read " + path.string());
    }
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return bytes.str();
}

void write_file(const fs::path &path, std::string_view bytes) {
    fs::create_directories(path.parent_path());
    std::ofstream file(path, std::ios::binary);
    if (!(file << bytes << std::flush)) {
        throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    }
}

void keep_fuzz_seed(std::string_view fuzzer, std::string_view bytes) {
    const size_t name = std::hash<std::string_view>()(bytes);
    write_file(build_path("test/seeds") / fuzzer / std::to_string(name), bytes);
}

TemporaryDirectory::~TemporaryDirectory() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
}

} // namespace backplane::test
