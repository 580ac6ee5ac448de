#include "shared_library.hpp"

#include "backplane/win32.hpp"
#include "library_file.hpp"

#include <psapi.h>

namespace backplane {
namespace {

namespace fs = std::filesystem;

// Never the working directory, nor the PATH. The program's own folder is left out too, since the
// probe's is another.
constexpr DWORD search_places = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32;

std::string missing_imports(const fs::path &library) {
    std::string missing;
    for (const std::string &name : read_library_file(library).imports) {
        const std::wstring wide = win32::to_utf16(name);
        const bool is_alias = name.starts_with("api-ms-") || name.starts_with("ext-ms-");
        if (std::error_code ignored; !is_alias &&
                                     !fs::exists(library.parent_path() / wide, ignored) &&
                                     !fs::exists(win32::system_directory() / wide, ignored)) {
            missing += (missing.empty() ? "" : ", ") + name;
        }
    }
    return missing;
}

} // namespace

SharedLibrary::SharedLibrary(const fs::path &path) {
    const fs::path full = fs::absolute(path);
    DWORD mode = 0;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX, &mode);
    handle_ = LoadLibraryExW(full.c_str(), nullptr, search_places);
    const DWORD error = GetLastError();
    SetThreadErrorMode(mode, nullptr);
    if (handle_) {
        return;
    }
    // The loader catches a crash in a library's constructors. It is one all the same.
    if (error == ERROR_DLL_INIT_FAILED || error == ERROR_NOACCESS ||
        error == ERROR_MR_MID_NOT_FOUND) {
        throw std::runtime_error("its constructors failed: " + win32::error_text(error));
    }
    const std::string missing = error == ERROR_MOD_NOT_FOUND ? missing_imports(full) : "";
    throw LoaderError(
        win32::error_text(error) +
        (missing.empty() ? "" : "; it needs " + missing + " in its own folder or the system's"));
}

void *SharedLibrary::symbol(const char *name) const {
    return reinterpret_cast<void *>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

void SharedLibrary::unload() {
    FreeLibrary(static_cast<HMODULE>(handle_));
    handle_ = nullptr;
}

std::vector<std::string> loaded_libraries() {
    std::vector<HMODULE> modules;
    DWORD bytes = 0;
    while (EnumProcessModules(GetCurrentProcess(), modules.data(), modules.size() * sizeof(HMODULE),
                              &bytes) &&
           bytes != modules.size() * sizeof(HMODULE)) {
        modules.resize(bytes / sizeof(HMODULE));
    }
    std::vector<std::string> files;
    for (const HMODULE module : modules) {
        files.push_back(win32::module_file(module).string());
    }
    return files;
}

bool is_mapped(const void *address) {
    MEMORY_BASIC_INFORMATION region{};
    return VirtualQuery(address, &region, sizeof region) != 0 && region.State == MEM_COMMIT;
}

fs::path executable_path() {
    return win32::module_file(nullptr);
}

} // namespace backplane
