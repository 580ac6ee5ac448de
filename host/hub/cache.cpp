#include "cache.hpp"

#include <algorithm>
#include <cctype>
#include <fstream>

#include <fmt/core.h>

#include "file_lock.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

bool is_hash(std::string_view text) {
    return !text.empty() && text.size() <= 128 &&
           std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) || c == '-'; });
}

bool stays_inside(const std::string &file) {
    const fs::path path(file);
    return !path.has_root_path() && std::find(path.begin(), path.end(), "..") == path.end() &&
           std::ranges::none_of(file, [](unsigned char c) { return c < ' ' || c == '\\'; });
}

std::runtime_error unsafe(std::string_view thing) {
    return std::runtime_error(fmt::format(
        "the server gave {} that is not safe to use in a path; check HF_ENDPOINT", thing));
}

} // namespace

Cache::Cache(const fs::path &root, const ModelSpec &spec)
    : folder_(root / fmt::format("models--{}--{}", spec.owner, spec.name)),
      locks_(root / ".locks" / folder_.filename()) {}

fs::path Cache::path_of(const std::string &commit, const std::string &file) const {
    if (!is_hash(commit)) {
        throw unsafe("a commit");
    }
    if (!stays_inside(file)) {
        throw unsafe("a file name");
    }
    const fs::path snapshot = folder_ / "snapshots" / commit;
    return file.empty() ? snapshot : snapshot / file;
}

std::optional<Revision> Cache::main_revision() const {
    Revision revision;
    std::ifstream(folder_ / "refs/main") >> revision.commit;
    if (!is_hash(revision.commit) || !fs::exists(path_of(revision.commit, ""))) {
        return std::nullopt;
    }
    const fs::path snapshot = path_of(revision.commit, "");
    for (const fs::directory_entry &entry : fs::recursive_directory_iterator(snapshot)) {
        if (entry.is_regular_file()) {
            revision.files.push_back(entry.path().lexically_relative(snapshot).generic_string());
        }
    }
    return revision;
}

void Cache::set_main(const std::string &commit) const {
    // A cache that is up to date may be read-only.
    if (const auto known = main_revision(); known && known->commit == commit) {
        return;
    }
    fs::create_directories(folder_ / "refs");
    if (!(std::ofstream(folder_ / "refs/main") << commit << std::flush)) {
        throw std::runtime_error("cannot write " + (folder_ / "refs/main").string());
    }
}

void Cache::add(const std::string &commit, const std::string &file, const std::string &etag,
                const std::function<void(const fs::path &)> &complete) const {
    if (!is_hash(etag)) {
        throw unsafe("an ETag");
    }
    const fs::path link = path_of(commit, file);
    const fs::path blob = folder_ / "blobs" / etag;
    for (const fs::path &directory : {link.parent_path(), blob.parent_path(), locks_}) {
        fs::create_directories(directory);
    }

    const FileLock lock(locks_ / (etag + ".lock"), "another download of the same file");
    if (!fs::exists(blob)) {
        const fs::path partial = blob.string() + ".incomplete";
        complete(partial);
        fs::rename(partial, blob);
    }
    if (!fs::exists(link)) {
        fs::remove(link); // one whose blob is gone
        fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
    }
}

} // namespace backplane::hub
