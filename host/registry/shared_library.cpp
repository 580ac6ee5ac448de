#include "shared_library.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace backplane {

SharedLibrary::SharedLibrary(const std::filesystem::path &path)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) {
        const std::string reason = dlerror();
        const std::string known = path.string() + ": ";
        throw std::runtime_error(reason.starts_with(known) ? reason.substr(known.size()) : reason);
    }
}

void *SharedLibrary::symbol(const char *name) const {
    return dlsym(handle_, name);
}

void SharedLibrary::unload() {
    dlclose(handle_);
    handle_ = nullptr;
}

std::filesystem::path executable_path() {
    return std::filesystem::read_symlink("/proc/self/exe");
}

} // namespace backplane
