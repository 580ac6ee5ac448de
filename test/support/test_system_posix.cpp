#include "test_system.hpp"

#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace backplane::test {

std::string native_name(std::string_view text) {
    return std::string(text);
}

std::string native_paths(std::string_view text) {
    return std::string(text);
}

void link_file(const std::filesystem::path &target, const std::filesystem::path &link) {
    std::filesystem::create_symlink(target, link);
}

void set_variable(const std::string &name, const std::string &value) {
    setenv(name.c_str(), value.c_str(), 1);
}

Path make_temporary_directory() {
    std::string name = std::filesystem::temp_directory_path() / "backplane-test-XXXXXX";
    if (!mkdtemp(name.data())) {
        throw std::system_error(errno, std::generic_category(), "cannot make " + name);
    }
    return name;
}

} // namespace backplane::test
