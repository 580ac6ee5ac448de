#include "shared_library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>

namespace backplane {

SharedLibrary::SharedLibrary(const std::filesystem::path &path)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) {
        const std::string reason = dlerror();
        const std::string known = path.string() + ": ";
        throw LoaderError(reason.starts_with(known) ? reason.substr(known.size()) : reason);
    }
}

void *SharedLibrary::symbol(const char *name) const {
    return dlsym(handle_, name);
}

void SharedLibrary::unload() {
    dlclose(handle_);
    handle_ = nullptr;
}

std::vector<std::string> loaded_libraries() {
    std::vector<std::string> files;
    dl_iterate_phdr(
        [](dl_phdr_info *library, size_t, void *list) {
            static_cast<std::vector<std::string> *>(list)->emplace_back(library->dlpi_name);
            return 0;
        },
        &files);
    return files;
}

bool is_mapped(const void *address) {
    const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) / page_size * page_size;
    unsigned char is_resident = 0;
    return page != 0 &&
           (mincore(reinterpret_cast<void *>(page), 1, &is_resident) == 0 || errno != ENOMEM);
}

std::filesystem::path executable_path() {
    return std::filesystem::read_symlink("/proc/self/exe");
}

} // namespace backplane
