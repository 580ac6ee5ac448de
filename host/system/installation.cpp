#include "installation.hpp"

#include <optional>
#include <string>
#include <vector>

#include "conventions.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

// Folders, relative to the prefix.
struct Layout {
    const char *libraries;
    const char *helpers;
    std::vector<const char *> programs;
};

struct Installation {
    fs::path prefix;
    fs::path libraries; // <libdir>/backplane
    fs::path helpers;   // <libexecdir>/backplane
};

Installation at_prefix(const fs::path &prefix, const Layout &layout) {
    return {prefix, (prefix / layout.libraries / "backplane").lexically_normal(),
            (prefix / layout.helpers / "backplane").lexically_normal()};
}

// Only a folder that the layout names leads to a prefix. A search upwards from any other could end
// in /tmp, and load a stranger's files.
std::vector<Installation> candidates(const std::string &own_folder, const Layout &layout) {
    std::vector<std::string> folders(layout.programs.begin(), layout.programs.end());
    folders.emplace_back(layout.libraries);
    folders.push_back(std::string(layout.helpers) + "/backplane");

    std::vector<Installation> found;
    for (const std::string &folder : folders) {
        if (own_folder.ends_with("/" + folder)) {
            const fs::path prefix = own_folder.substr(0, own_folder.size() - folder.size());
            found.push_back(at_prefix(prefix, layout));
        }
    }
    return found;
}

Installation locate() {
    const Layout installed{BACKPLANE_LIBDIR, BACKPLANE_LIBEXECDIR, {BACKPLANE_BINDIR}};
    const Layout built{"lib", "libexec", {"test/bin", "bin"}};

    const std::string own_folder = own_file().parent_path().generic_string();
    std::optional<Installation> bare; // one that has lost its plugins
    for (const Layout &layout : {installed, built}) {
        for (const Installation &candidate : candidates(own_folder, layout)) {
            if (std::error_code ignored; fs::exists(candidate.libraries, ignored)) {
                return candidate;
            }
            bare = bare.value_or(candidate);
        }
    }
    return bare.value_or(at_prefix(standard_prefix(), installed));
}

const Installation &installation() {
    static const Installation found = locate();
    return found;
}

} // namespace

fs::path installation_prefix() {
    return installation().prefix;
}

fs::path plugin_directory() {
    return installation().libraries / "plugins";
}

fs::path helper_path(std::string_view name) {
    return installation().helpers / (std::string(name) + program_suffix);
}

} // namespace backplane
