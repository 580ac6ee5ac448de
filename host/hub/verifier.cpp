#include "verifier.hpp"

#include <algorithm>
#include <fstream>

#include <fmt/core.h>

#include "checksum.hpp"
#include "log.hpp"
#include "system.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

std::string marker_of(const fs::path &file, const std::string &etag) {
    return etag + '-' + change_stamp(file);
}

} // namespace

bool Verifier::is_intact(const fs::path &file, const std::string &name, const FileInfo &info) {
    if (!fs::is_regular_file(file)) {
        return false;
    }
    const std::string marker = marker_of(file, info.etag);
    if (failed_markers_.contains(marker)) {
        return false;
    }
    const auto reject = [&](const std::string &cause) {
        log_warning(fmt::format("the cached {} is damaged: {}", name, cause));
        failed_markers_.insert(marker);
        return false;
    };
    const uint64_t size = fs::file_size(file);
    if (info.size && size != *info.size) {
        return reject(fmt::format("it has {} bytes, not {}", size, *info.size));
    }
    if (!is_checksum(info.etag) || has_marker(marker)) {
        return true;
    }
    log_info("verifying " + name);
    Checksum checksum(info.etag, size);
    checksum.add_file(file, name);
    if (!checksum.matches()) {
        return reject("its checksum is not the hub's");
    }
    write_marker(marker);
    return true;
}

void Verifier::remember(const fs::path &file, const std::string &etag) const {
    if (is_checksum(etag)) {
        write_marker(marker_of(file, etag));
    }
}

bool Verifier::has_marker(const std::string &marker) const {
    return std::ranges::any_of(folders_, [&](const fs::path &folder) {
        std::error_code unreadable;
        return fs::exists(folder / marker, unreadable);
    });
}

void Verifier::write_marker(const std::string &marker) const {
    for (const fs::path &folder : folders_) {
        std::error_code read_only;
        fs::create_directories(folder, read_only);
        if (std::ofstream(folder / marker)) {
            return;
        }
    }
}

} // namespace backplane::hub
