#include "cache.hpp"

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "checksum.hpp"
#include "file.hpp"
#include "file_lock.hpp"
#include "json_file.hpp"
#include "log.hpp"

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

// Returns all that is below `folder`, other than folders. Links count even if they dangle.
std::vector<fs::path> files_below(const fs::path &folder) {
    std::vector<fs::path> files;
    std::error_code missing;
    for (const fs::directory_entry &entry : fs::recursive_directory_iterator(folder, missing)) {
        if (!entry.is_directory()) {
            files.push_back(entry.path());
        }
    }
    return files;
}

std::string read_ref(const fs::path &path) {
    std::string commit;
    std::ifstream(path) >> commit;
    return commit;
}

void replace_file(const fs::path &path, std::string_view text) {
    fs::create_directories(path.parent_path());
    OutputFile file(path);
    file.write(0, std::as_bytes(std::span(text)));
    file.commit();
}

// MinGW's copy_file takes any two files of one drive for the same, and so cannot overwrite.
void copy_over(const fs::path &source, const fs::path &destination) {
    fs::remove(destination);
    fs::copy_file(source, destination);
}

// Reads our listing or huggingface_hub's, which differ in the key of the checksum. One that is
// damaged counts as missing.
Listing read_listing(const fs::path &path) {
    Listing listing;
    try {
        for (const JsonNode &file : JsonNode::read_if_present(path)["files"].members()) {
            FileInfo &info = listing[file.key()];
            info.etag =
                file["etag"].text_or(file["lfs_sha256"].text_or(file["blob_id"].text_or("")));
            if (file["size"]) {
                info.size = file["size"].integer(0, INT64_MAX);
            }
        }
    } catch (const FileError &) {
        return {};
    }
    return listing;
}

std::string listing_text(const Listing &listing) {
    nlohmann::json files = nlohmann::json::object();
    for (const auto &[name, info] : listing) {
        files[name]["etag"] = info.etag;
        if (info.size) {
            files[name]["size"] = *info.size;
        }
    }
    return nlohmann::json{{"files", files}}.dump();
}

std::vector<fs::path> marker_folders(const fs::path &repository, const fs::path &own_cache) {
    std::vector<fs::path> folders = {repository / ".backplane/verified"};
    if (!own_cache.empty()) {
        folders.push_back(own_cache / "verified"); // This one serves a cache that is read-only.
    }
    return folders;
}

} // namespace

Cache::Cache(const Environment &environment, const ModelSpec &spec)
    : folder_(environment.cache / fmt::format("models--{}--{}", spec.owner, spec.name)),
      locks_(environment.cache / ".locks" / folder_.filename()),
      uses_symlinks_(environment.uses_symlinks),
      verifier_(marker_folders(folder_, environment.own_cache)) {}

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

fs::path Cache::own_listing_path(const std::string &commit) const {
    return folder_ / ".backplane" / (commit + ".json");
}

Listing Cache::listing_of(const std::string &commit) const {
    const fs::path snapshot = path_of(commit, "");
    Listing listing = read_listing(own_listing_path(commit));
    const Listing tree = read_listing(folder_ / "trees" / (commit + ".json"));
    for (const fs::path &path : files_below(snapshot)) {
        const std::string name = path.lexically_relative(snapshot).generic_string();
        FileInfo &info = listing[name];
        if (!info.etag.empty()) {
            continue;
        }
        if (tree.contains(name)) {
            info = tree.at(name);
        } else if (fs::is_symlink(path)) {
            info.etag = fs::read_symlink(path).filename().string();
        }
    }
    return listing;
}

std::vector<std::string> Cache::commits() const {
    std::set<std::string> named;
    for (const fs::path &ref : files_below(folder_ / "refs")) {
        named.insert(read_ref(ref));
    }
    const std::string main = read_ref(folder_ / "refs/main");
    std::multimap<fs::file_time_type, std::string, std::greater<>> by_age;
    std::error_code missing;
    for (const fs::directory_entry &entry :
         fs::directory_iterator(folder_ / "snapshots", missing)) {
        const std::string commit = entry.path().filename().string();
        if (!is_hash(commit)) {
            continue;
        }
        // We keep a listing only of main, so a commit that has one was main, whatever else it is.
        if (commit == main) {
            by_age.emplace(fs::file_time_type::max(), commit);
        } else if (fs::exists(own_listing_path(commit))) {
            by_age.emplace(fs::last_write_time(own_listing_path(commit)), commit);
        } else if (!named.contains(commit)) {
            by_age.emplace(entry.last_write_time(), commit);
        }
    }
    std::vector<std::string> commits;
    for (const auto &[time, commit] : by_age) {
        commits.push_back(commit);
    }
    return commits;
}

bool Cache::has_intact(const std::string &commit, const std::string &file, const FileInfo &info) {
    return verifier_.is_intact(path_of(commit, file), file, info);
}

bool Cache::link_to_blob(const fs::path &link, const std::string &etag) const {
    if (!uses_symlinks_) {
        return false;
    }
    std::error_code error;
    fs::create_symlink((folder_ / "blobs" / etag).lexically_relative(link.parent_path()), link,
                       error);
    return !error;
}

// A cache without links has no blobs, so a file that a new commit leaves unchanged is found only in
// an older snapshot.
void Cache::copy_from_other_snapshot(const std::string &file, const FileInfo &info,
                                     const fs::path &destination) {
    for (const std::string &commit : commits()) {
        const fs::path path = path_of(commit, file);
        if (fs::is_regular_file(fs::symlink_status(path)) &&
            listing_of(commit)[file].etag == info.etag && has_intact(commit, file, info)) {
            copy_over(path, destination);
            fs::permissions(destination, fs::perms::owner_write, fs::perm_options::add);
            return;
        }
    }
}

void Cache::add(const std::string &commit, const std::string &file, const FileInfo &info,
                const std::function<void(const fs::path &)> &complete) {
    if (!is_hash(info.etag)) {
        throw unsafe("an ETag");
    }
    const fs::path entry = path_of(commit, file);
    const fs::path blob = folder_ / "blobs" / info.etag;
    const fs::path partial = blob.string() + ".incomplete";
    for (const fs::path &directory : {entry.parent_path(), blob.parent_path(), locks_}) {
        std::error_code error;
        if (fs::create_directories(directory, error); error) {
            throw FileError(directory, "{}; set HF_HUB_CACHE to a folder that you can write",
                            error.message());
        }
    }

    const FileLock lock(locks_ / (info.etag + ".lock"), "another download of the same file");
    if (has_intact(commit, file, info)) {
        return;
    }
    const bool may_have_links = fs::exists(blob);
    if (!verifier_.is_intact(blob, file, info)) {
        copy_from_other_snapshot(file, info, partial);
        complete(partial);
        // Renaming leaves a damaged blob as it is for any process that has it open.
        fs::rename(partial, blob);
    }
    fs::remove(entry);
    if (!link_to_blob(entry, info.etag)) {
        // Other snapshots may link to a blob that was here before, so that one has to stay.
        if (may_have_links) {
            copy_over(blob, partial);
        }
        fs::rename(may_have_links ? partial : blob, entry);
    }
    verifier_.remember(entry, info.etag);
}

// Offline, huggingface_hub looks only in the snapshot of main, and would lose sight of the other
// quants when we move it.
void Cache::link_unchanged_models(const Revision &revision) const {
    for (const auto &[name, info] : revision.files) {
        if (name.ends_with(".gguf") && stays_inside(name) && is_checksum(info.etag) &&
            fs::exists(folder_ / "blobs" / info.etag)) {
            const fs::path link = path_of(revision.commit, name);
            fs::create_directories(link.parent_path());
            link_to_blob(link, info.etag);
        }
    }
}

void Cache::set_main(const Revision &revision) const {
    if (read_ref(folder_ / "refs/main") != revision.commit) {
        link_unchanged_models(revision);
        replace_file(folder_ / "refs/main", revision.commit);
    }
    // A server without a tree describes only the files that we fetch, so earlier runs know more.
    const Listing saved = read_listing(own_listing_path(revision.commit));
    Listing listing = revision.files;
    for (auto &[name, info] : listing) {
        if (info.etag.empty() && saved.contains(name)) {
            info = saved.at(name);
        }
    }
    // A cache that is up to date may be read-only, and it works without our listing.
    try {
        if (listing != saved) {
            replace_file(own_listing_path(revision.commit), listing_text(listing));
        }
    } catch (const std::runtime_error &error) {
        log_verbose(error.what());
    }
}

} // namespace backplane::hub
