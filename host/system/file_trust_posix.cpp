#include "file_trust.hpp"

#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/core.h>

#include "installation.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

constexpr int max_links = 40; // as in Linux

struct OwnFile {
    OwnFile() { stat(path.c_str(), &status); }

    bool lies_in(const fs::path &folder) const {
        return std::ranges::mismatch(folder, path).in1 == folder.end();
    }

    fs::path path = own_file();
    struct stat status{};
};

std::optional<std::string> exposure_of_entry(const fs::path &path, const struct stat &status) {
    static const OwnFile own;
    if (own.lies_in(path)) {
        return std::nullopt;
    }
    if (status.st_uid != 0 && status.st_uid != geteuid() && status.st_uid != own.status.st_uid) {
        return fmt::format("{} belongs to user {}", path.string(), status.st_uid);
    }
    // In a sticky directory, only its owner can replace an entry.
    if (S_ISLNK(status.st_mode) || (S_ISDIR(status.st_mode) && (status.st_mode & S_ISVTX))) {
        return std::nullopt;
    }
    if (status.st_mode & S_IWOTH) {
        return fmt::format("{} can be written by everyone", path.string());
    }
    const bool is_our_group = (own.status.st_mode & S_IWGRP) && own.status.st_gid == status.st_gid;
    if ((status.st_mode & S_IWGRP) && !is_our_group) {
        return fmt::format("{} can be written by group {}", path.string(), status.st_gid);
    }
    return std::nullopt;
}

// Takes the steps that the kernel takes, since a link may lead through any directory.
std::optional<std::string> exposure_along(const fs::path &path, int links_left) {
    fs::path reached;
    for (const fs::path &name : path) {
        if (name.empty() || name == ".") {
            continue;
        }
        reached = name == ".." ? reached.parent_path() : reached / name;
        struct stat status{};
        if (lstat(reached.c_str(), &status) != 0 || links_left == 0) {
            return fmt::format("{} cannot be examined", reached.string());
        }
        if (auto exposure = exposure_of_entry(reached, status)) {
            return exposure;
        }
        if (std::error_code ignored; S_ISLNK(status.st_mode)) {
            const fs::path target = reached.parent_path() / fs::read_symlink(reached, ignored);
            if (auto exposure = exposure_along(target, links_left - 1)) {
                return exposure;
            }
            reached = fs::canonical(reached, ignored);
        }
    }
    return std::nullopt;
}

} // namespace

bool has_borrowed_rights() {
    return getauxval(AT_SECURE) != 0;
}

std::optional<std::string> exposure_to_other_users(const fs::path &path) {
    const bool is_privileged = geteuid() == 0 || has_borrowed_rights();
    return is_privileged ? exposure_along(path, max_links) : std::nullopt;
}

} // namespace backplane
