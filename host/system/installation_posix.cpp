#include "installation.hpp"

#include <dlfcn.h>
#include <link.h>

namespace backplane {

namespace fs = std::filesystem;

fs::path own_file() {
    Dl_info info{};
    link_map *object = nullptr;
    const bool is_library = dladdr1(reinterpret_cast<void *>(&own_file), &info,
                                    reinterpret_cast<void **>(&object), RTLD_DL_LINKMAP) != 0 &&
                            object->l_name[0] != '\0';
    std::error_code ignored;
    return fs::canonical(is_library ? object->l_name : "/proc/self/exe", ignored);
}

fs::path standard_prefix() {
    return BACKPLANE_PREFIX;
}

fs::path third_party_plugin_directory() {
    return "/usr/local/lib/backplane/plugins";
}

fs::path system_settings_directory() {
    std::error_code ignored;
    const fs::path prefix = installation_prefix();
    const bool is_in_place = fs::equivalent(prefix, standard_prefix(), ignored);
    return (is_in_place ? fs::path(BACKPLANE_FULL_SYSCONFDIR) : prefix / "etc") / "backplane";
}

} // namespace backplane
