#include "test_system.hpp"

#include <cstdlib>
#include <random>

namespace backplane::test {

namespace fs = std::filesystem;

std::string native_name(std::string_view text) {
    std::string name(text);
    for (size_t place = 0; (place = name.find(".so", place)) != std::string::npos;) {
        name.replace(place, 3, ".dll");
    }
    return name.ends_with("bin/host") ? name + ".exe" : name;
}

std::string native_paths(std::string_view text) {
    std::string paths;
    for (const char c : text) {
        if (c == '/' &&
            (paths.empty() || std::string_view(";='\"").find(paths.back()) != text.npos)) {
            paths += "C:";
        }
        paths += c == ':' ? ';' : c;
    }
    return paths;
}

void link_file(const fs::path &target, const fs::path &link) {
    fs::copy_file(target, link);
}

void set_variable(const std::string &name, const std::string &value) {
    _putenv_s(name.c_str(), value.c_str());
}

// So that every test meets a space, and letters that no legacy code page has together.
Path make_temporary_directory() {
    while (true) {
        const std::string name = "backplane тест 試-" + std::to_string(std::random_device()());
        if (const fs::path path = fs::temp_directory_path() / name; fs::create_directory(path)) {
            return path;
        }
    }
}

} // namespace backplane::test
