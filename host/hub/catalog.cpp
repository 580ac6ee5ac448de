#include "catalog.hpp"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <set>

#include <fmt/core.h>

#include "environment.hpp"
#include "file_error.hpp"
#include "huggingface/folder.hpp"
#include "json_file.hpp"
#include "model_spec.hpp"
#include "setting_places.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

using LocalModels = std::vector<LocalModel>;

// This reaches PUBLISHER/REPOSITORY/QUANT/FILE, and ends a loop of links.
constexpr int max_folder_depth = 4;

// Returns the entries in the order of their names, or none if the folder cannot be read.
std::vector<fs::path> entries_of(const fs::path &folder) {
    std::vector<fs::path> entries;
    std::error_code error;
    for (fs::directory_iterator next(folder, error), end; !error && next != end;
         next.increment(error)) {
        entries.push_back(next->path());
    }
    std::ranges::sort(entries);
    return entries;
}

bool is_folder(const fs::path &path) {
    std::error_code ignored;
    return fs::is_directory(path, ignored);
}

// Returns the files and links below a folder, down to a depth, by their paths from there.
Listing files_in(const fs::path &folder, int depth) {
    Listing listing;
    for (const fs::path &entry : entries_of(folder)) {
        const std::string name = entry.filename().string();
        if (!is_folder(entry)) {
            listing[name];
        } else if (depth > 1) {
            for (const auto &[inner, info] : files_in(entry, depth - 1)) {
                listing[name + '/' + inner];
            }
        }
    }
    return listing;
}

// Returns a model with the size and the time of those of its files that are there.
LocalModel measured(std::string name, Store store, const fs::path &root, const Candidate &found) {
    LocalModel model{.name = std::move(name),
                     .path = found.model.empty() ? root : root / found.model,
                     .store = store,
                     .root = root,
                     .files = found.files};
    for (const std::string &file : model.files) {
        std::error_code missing;
        if (const uint64_t size = fs::file_size(root / file, missing); !missing) {
            const auto time =
                std::chrono::file_clock::to_sys(fs::last_write_time(root / file, missing));
            model.bytes += size;
            model.modified = std::max<int64_t>(
                model.modified,
                std::chrono::floor<std::chrono::seconds>(time).time_since_epoch().count());
        }
    }
    return model;
}

bool has_name(const LocalModels &models, const std::string &name) {
    return std::ranges::count(models, name, &LocalModel::name) != 0;
}

// A model has the name of its file or its Hugging Face folder. As in llama.cpp, one that is alone
// in a subfolder is found by that name too.
void add_folder(const fs::path &top, const fs::path &folder, int depth, LocalModels &models) {
    const std::vector<StoredModel> found = stored_models(files_in(folder, 1), folder);
    for (const auto &[stem, candidate] : found) {
        const std::string folder_name = folder.filename().string();
        const fs::path place = (stem.empty() ? folder : folder / stem).lexically_relative(top);
        const std::string name = stem.empty() ? folder_name : stem;
        const std::string free_name = !has_name(models, name) ? name : place.generic_string();
        LocalModel model = measured(has_name(models, free_name) ? free_name + '/' : free_name,
                                    Store::folder, folder, candidate);
        model.other_name = found.size() == 1 && folder != top ? folder_name : "";
        models.push_back(std::move(model));
    }
    for (const fs::path &entry : entries_of(folder)) {
        // An embedder's dense head has the files of a model, and is only a part of one.
        const std::string entry_name = entry.filename().string();
        if (depth > 1 && is_folder(entry) && !entry_name.starts_with('.') &&
            !huggingface::is_module_file(entry_name + "/config.json")) {
            add_folder(top, entry, depth - 1, models);
        }
    }
}

// Returns the shortest QUANT with which OWNER/REPO:QUANT means this file.
std::string quant_for(const std::string &stem, const Candidate &file, const Listing &listing) {
    const std::string word = stem.substr(stem.find_last_of("/-.") + 1);
    const std::vector<Candidate> meant = find_candidates({.quant = word}, listing);
    return meant.size() == 1 && meant.front().model == file.model ? word : file.model;
}

// The snapshot of main comes first, so that a model has the files that -hf would load.
void add_repository(const fs::path &folder, const std::string &repository, LocalModels &models) {
    std::string main;
    std::ifstream(folder / "refs/main") >> main;
    std::vector<fs::path> snapshots = entries_of(folder / "snapshots");
    std::ranges::stable_partition(snapshots,
                                  [&](const fs::path &path) { return path.filename() == main; });
    std::set<std::string> seen;
    for (const fs::path &snapshot : snapshots) {
        const Listing listing = files_in(snapshot, max_folder_depth);
        for (const auto &[stem, candidate] : stored_models(listing, snapshot)) {
            std::string name =
                stem.empty() ? repository : repository + ':' + quant_for(stem, candidate, listing);
            name = has_name(models, name) ? repository + ':' + candidate.model : name;
            if (LocalModel model = measured(name, Store::hub, snapshot, candidate);
                model.bytes != 0 && seen.insert(candidate.model).second) {
                model.other_name = stem.substr(stem.rfind('/') + 1);
                if (const std::string projector = projector_for(candidate.model, listing);
                    !projector.empty()) {
                    model.projector = snapshot / projector;
                }
                models.push_back(std::move(model));
            }
        }
    }
}

void add_hub_cache(LocalModels &models) {
    fs::path cache;
    try {
        cache = Environment::of_process().cache;
    } catch (const std::runtime_error &) {
        return; // There is no home for a cache to be in.
    }
    constexpr std::string_view prefix = "models--";
    for (const fs::path &folder : entries_of(cache)) {
        std::string name = folder.filename().string();
        if (name.starts_with(prefix)) {
            name.erase(0, prefix.size());
            if (const size_t dashes = name.find("--"); dashes != std::string::npos) {
                name.replace(dashes, 2, "/");
            }
            add_repository(folder, name, models);
        }
    }
}

// A manifest lies at REGISTRY/NAMESPACE/MODEL/TAG, and Ollama leaves its own registry and namespace
// out of a name.
std::string ollama_name(std::string path) {
    path[path.rfind('/')] = ':';
    for (const std::string_view usual : {"registry.ollama.ai/library/", "registry.ollama.ai/"}) {
        if (path.starts_with(usual)) {
            return path.substr(usual.size());
        }
    }
    return path;
}

// A manifest lists layers, each a blob that is named for its digest.
std::optional<LocalModel> read_manifest(const fs::path &store, const std::string &manifest) {
    constexpr std::string_view kind_prefix = "application/vnd.ollama.image.";
    std::map<std::string, std::string> blobs; // by kind
    try {
        for (const JsonNode &layer :
             JsonNode::read(store / "manifests" / manifest)["layers"].members()) {
            std::string blob = layer["digest"].text();
            std::ranges::replace(blob, ':', '-');
            if (const std::string &type = layer["mediaType"].text();
                type.starts_with(kind_prefix) && blob.find_first_of("/\\") == std::string::npos) {
                blobs.emplace(type.substr(kind_prefix.size()), blob);
            }
        }
    } catch (const std::runtime_error &) {
        return std::nullopt; // It is no manifest.
    }
    if (!blobs.contains("model")) {
        return std::nullopt;
    }
    LocalModel model = measured(ollama_name(manifest), Store::ollama, store / "blobs",
                                {blobs["model"], {blobs["model"]}});
    if (blobs.contains("projector")) {
        model.projector = model.root / blobs["projector"];
    }
    if (blobs.contains("adapter")) {
        model.problem = fmt::format("Ollama adds an adapter to it; use -m {} --lora {}",
                                    model.path.string(), (model.root / blobs["adapter"]).string());
    }
    if (blobs.contains("system")) {
        model.notice =
            fmt::format("Ollama's system prompt for it is not used; `chat -sysf {}` does",
                        (model.root / blobs["system"]).string());
    }
    if (constexpr std::string_view on_hub = "hf.co/"; model.name.starts_with(on_hub)) {
        model.other_name = model.name.substr(on_hub.size());
    }
    return model;
}

// Ollama's service keeps its store in a home of its own.
std::vector<fs::path> ollama_stores() {
    if (const char *named = std::getenv("OLLAMA_MODELS"); named && *named) {
        return {named};
    }
    std::vector<fs::path> stores = {"/usr/share/ollama/.ollama/models", "/var/lib/ollama"};
    const char *profile = std::getenv("USERPROFILE");
    if (const fs::path home = profile ? profile : home_directory(process_environment());
        !home.empty()) {
        stores.insert(stores.begin(), home / ".ollama/models");
    }
    return stores;
}

void add_ollama_stores(LocalModels &models) {
    for (const fs::path &store : ollama_stores()) {
        for (const auto &[manifest, info] : files_in(store / "manifests", max_folder_depth)) {
            if (std::ranges::count(manifest, '/') + 1 == max_folder_depth) {
                if (auto model = read_manifest(store, manifest);
                    model && !has_name(models, model->name)) {
                    models.push_back(std::move(*model));
                }
            }
        }
    }
}

// ---- Deleting ----

// Returns the file that a path leads to.
fs::path target_of(const fs::path &path) {
    std::error_code ignored;
    return fs::weakly_canonical(path, ignored);
}

// Returns a path without links among its folders. It may be a link itself.
fs::path entry_of(const fs::path &path) {
    return target_of(path.parent_path()) / path.filename();
}

// A model needs its file, and every link on the way there.
void note_use(fs::path path, const std::string &user, std::map<fs::path, std::string> &used) {
    constexpr int max_links = 40;
    used[target_of(path)] = user;
    std::error_code is_no_link;
    for (int links = 0; links < max_links && !is_no_link; ++links) {
        const fs::path entry = entry_of(path);
        used[entry] = user;
        path = entry.parent_path() / fs::read_symlink(entry, is_no_link);
    }
}

void require_unused(const fs::path &path, const std::map<fs::path, std::string> &used) {
    if (const auto user = used.find(entry_of(path)); user != used.end()) {
        throw FileError(path, "{} uses it too, since a link joins the two; delete that link first",
                        user->second);
    }
}

// Returns how many bytes that frees, which for a link or a file with other names is none.
uint64_t remove_entry(const fs::path &path) {
    std::error_code error;
    const bool is_last_name =
        fs::is_regular_file(fs::symlink_status(path, error)) && fs::hard_link_count(path) == 1;
    const uint64_t size = is_last_name ? fs::file_size(path) : 0;
    if (fs::remove(path, error); error) {
        throw FileError(path, "cannot be deleted: {}", error.message());
    }
    return size;
}

void remove_empty_folders(const fs::path &folder) {
    if (std::error_code ignored; is_folder(folder) && !fs::is_symlink(folder, ignored)) {
        std::ranges::for_each(entries_of(folder), remove_empty_folders);
        fs::remove(folder, ignored); // which fails unless it is empty
    }
}

// The configuration and the tokenizer of a folder also serve weights in a form that we do not read.
bool has_other_weights(const Listing &listing) {
    return std::ranges::any_of(listing, [](const auto &entry) {
        const fs::path ending = fs::path(entry.first).extension();
        return std::ranges::count(split_list(".bin .h5 .msgpack .onnx .pt .pth", ' '),
                                  ending.string()) != 0;
    });
}

std::vector<std::string> own_files(const LocalModel &model, const fs::path &root) {
    std::vector<std::string> files = model.files;
    const Listing listing = files_in(root, max_folder_depth);
    if (model.path == model.root) {
        // Another snapshot may have the weights in other shards.
        for (const auto &[stem, candidate] : stored_models(listing, root)) {
            files = stem.empty() ? candidate.files : files;
        }
        if (has_other_weights(listing)) {
            std::erase_if(files, [](const std::string &name) {
                return name.find(".safetensors") == name.npos;
            });
        }
    }
    return files;
}

uint64_t remove_from_folder(const LocalModel &model, const std::map<fs::path, std::string> &used) {
    if (model.path == model.root && fs::is_symlink(model.root)) {
        return remove_entry(model.root);
    }
    const std::vector<std::string> files = own_files(model, model.root);
    for (const std::string &file : files) {
        require_unused(model.root / file, used);
    }
    uint64_t freed = 0;
    for (const std::string &file : files) {
        freed += remove_entry(model.root / file);
    }
    if (model.path == model.root || !model.other_name.empty()) {
        remove_empty_folders(model.root);
    }
    return freed;
}

// The model leaves every snapshot, and a blob goes once no link leads to it. A projector goes with
// the last model of its repository.
uint64_t remove_from_cache(const LocalModel &model, std::map<fs::path, std::string> used,
                           bool is_last) {
    const fs::path repository = model.root.parent_path().parent_path();
    std::vector<fs::path> paths;
    for (const fs::path &snapshot : entries_of(repository / "snapshots")) {
        std::vector<std::string> files = own_files(model, snapshot);
        for (const auto &[name, info] : files_in(snapshot, max_folder_depth)) {
            if (is_last && name.ends_with(".gguf")) {
                files.push_back(name);
            }
        }
        for (const std::string &file : files) {
            require_unused(paths.emplace_back(snapshot / file), used);
        }
    }
    uint64_t freed = 0;
    std::set<fs::path> blobs;
    for (const fs::path &path : paths) {
        blobs.insert(target_of(path));
        freed += remove_entry(path);
    }
    const Listing left = files_in(repository / "snapshots", INT_MAX);
    for (const auto &[name, info] : left) {
        used[target_of(repository / "snapshots" / name)];
    }
    for (const fs::path &blob : blobs) {
        if (blob.parent_path() == target_of(repository / "blobs") && !used.contains(blob)) {
            freed += remove_entry(blob);
        }
    }
    if (left.empty() && entries_of(repository / "blobs").empty()) {
        fs::remove_all(repository);
    }
    return freed;
}

} // namespace

std::vector<LocalModel> list_local_models(const fs::path &folder) {
    LocalModels models;
    if (!folder.empty()) {
        const fs::path whole = fs::absolute(folder).lexically_normal();
        const fs::path top = whole.has_filename() ? whole : whole.parent_path();
        add_folder(top, top, max_folder_depth, models);
    }
    add_hub_cache(models);
    add_ollama_stores(models);
    return models;
}

const LocalModel *find_local_model(std::span<const LocalModel> models, const std::string &name) {
    if (const auto exact = std::ranges::find(models, name, &LocalModel::name);
        exact != models.end()) {
        return &*exact;
    }
    // Ollama's clients add the tag "latest", and people add the ending of a file.
    const auto bare = [](const std::string &text) {
        std::string lower = lower_case(text);
        for (const std::string_view ending : {":latest", ".gguf"}) {
            lower.resize(lower.size() - (lower.ends_with(ending) ? ending.size() : 0));
        }
        return lower;
    };
    const std::string wanted = bare(name);
    const std::function<bool(const LocalModel &)> tests[] = {
        [&](const LocalModel &model) { return bare(model.name) == wanted; },
        [&](const LocalModel &model) { return bare(model.other_name) == wanted; },
        [&](const LocalModel &model) { return bare(model.name).starts_with(wanted + ':'); }};
    for (const auto &fits : tests) {
        if (!wanted.empty() && std::ranges::count_if(models, fits) == 1) {
            return &*std::ranges::find_if(models, fits);
        }
    }
    return nullptr;
}

uint64_t remove_local_model(const LocalModel &model, std::span<const LocalModel> models) {
    if (model.store == Store::ollama) {
        throw std::runtime_error(fmt::format(
            "{0} is in Ollama's store, which is only read here; use `ollama rm {0}`", model.name));
    }
    std::map<fs::path, std::string> used; // by other models, with the name of one
    bool is_last = true;
    for (const LocalModel &other : models) {
        if (other.name != model.name) {
            for (const std::string &file : other.files) {
                note_use(other.root / file, other.name, used);
            }
            is_last = is_last && other.root.parent_path() != model.root.parent_path();
        }
    }
    return model.store == Store::folder ? remove_from_folder(model, used)
                                        : remove_from_cache(model, std::move(used), is_last);
}

} // namespace backplane::hub
