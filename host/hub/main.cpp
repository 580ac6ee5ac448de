// pull OWNER/REPO[:QUANT] ORIGIN: the helper behind `backplane pull` and -hf. ORIGIN is empty, or
// says where the setting `offline` was switched on. pull --get URL: the helper behind `backplane
// ps`, which answers with the body at that URL. It sends the key in BACKPLANE_API_KEY.
//
// Standard output is the answer to the host: the model's path with exit status 0, and otherwise
// the error, with 2 for wrong usage and 1 for the rest. Progress goes to standard error. The
// helper ends when the host does.
#include <algorithm>
#include <cstdlib>
#include <ranges>

#include <fmt/core.h>

#include "additions.hpp"
#include "console.hpp"
#include "file_error.hpp"
#include "hub.hpp"
#include "huggingface/folder.hpp"
#include "log.hpp"
#include "system.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

// A folder's config.json must be in `snapshot` already.
std::vector<std::string> needed_files(const Candidate &candidate, const fs::path &snapshot) {
    std::vector<std::string> files = candidate.files;
    if (candidate.model.empty() && !huggingface::needs_tokenizer(snapshot / "config.json")) {
        std::erase(files, huggingface::tokenizer_file);
    }
    return files;
}

// A folder's weights are looked up only once its other files have passed, since its index is one.
bool is_whole(const Candidate &candidate, const Revision &revision, Cache &cache) {
    const auto is_intact = [&](const std::string &file) {
        return revision.files.contains(file) &&
               cache.has_intact(revision.commit, file, revision.files.at(file));
    };
    const fs::path snapshot = cache.path_of(revision.commit, "");
    const bool is_folder = candidate.model.empty();
    return (!is_folder || is_intact("config.json")) &&
           std::ranges::all_of(needed_files(candidate, snapshot), is_intact) &&
           (!is_folder || std::ranges::all_of(weight_files(revision.files, snapshot), is_intact));
}

// Returns the best model that is whole and intact, of the latest commit that has it.
std::optional<fs::path> find_in_cache(const ModelSpec &spec, Cache &cache) {
    std::vector<Revision> revisions;
    for (const std::string &commit : cache.commits()) {
        revisions.push_back({commit, cache.listing_of(commit)});
    }
    std::multimap<int, std::pair<Candidate, const Revision *>> by_rank;
    for (const Revision &revision : revisions) {
        for (const Candidate &candidate : find_candidates(spec, revision.files)) {
            const std::string sign =
                candidate.model.empty() ? "config.json" : candidate.files.back();
            if (fs::exists(cache.path_of(revision.commit, sign))) {
                by_rank.emplace(candidate.rank, std::pair(candidate, &revision));
            }
        }
    }
    std::vector<Candidate> candidates;
    for (const auto &[rank, entry] : by_rank) {
        candidates.push_back(entry.first);
    }
    for (const auto &[rank, entry] : by_rank) {
        if (!has_clear_choice(candidates)) {
            break;
        }
        const auto &[candidate, revision] = entry;
        if (is_whole(candidate, *revision, cache)) {
            return cache.path_of(revision->commit, candidate.model);
        }
        candidates.erase(candidates.begin());
    }
    return std::nullopt;
}

fs::path download(const ModelSpec &spec, const Environment &environment, Cache &cache,
                  bool takes_projector) {
    Hub hub(environment, spec);
    Revision revision = hub.main_revision([&] { return find_in_cache(spec, cache).has_value(); });
    const std::vector<Candidate> candidates = find_candidates(spec, revision.files);
    if (!has_clear_choice(candidates)) {
        throw std::runtime_error(explain_no_choice(spec, revision.files));
    }
    const Candidate &choice = candidates.front();
    const auto fetch_all = [&](const std::vector<std::string> &files) {
        for (const std::string &file : files) {
            if (!revision.files.contains(file)) {
                throw std::runtime_error(
                    fmt::format("{} has no {}, which the model needs; use another repository",
                                spec.repository(), printable(file)));
            }
        }
        for (const std::string &file : files) {
            hub.fetch(revision, file, cache);
        }
    };
    fs::path path = cache.path_of(revision.commit, choice.model);
    if (choice.model.empty()) {
        fetch_all({"config.json"});
        huggingface::check_folder_config(path / "config.json");
    }
    fetch_all(needed_files(choice, path));
    if (choice.model.empty()) {
        fetch_all(weight_files(revision.files, path));
    }
    const auto fetch_companion = [&](const std::string &file, std::string_view what) {
        try {
            fetch_all(file.empty() ? std::vector<std::string>() : std::vector{file});
        } catch (const std::runtime_error &error) {
            log_warning(fmt::format("the model comes without its {}: {}", what, error.what()));
        }
    };
    if (takes_projector) {
        fetch_companion(projector_for(choice.model, revision.files), "projector for images");
    }
    const auto names = std::views::keys(revision.files);
    fetch_companion(draft_head_for(choice.model, std::vector(names.begin(), names.end())),
                    "draft head");
    // This comes last, so that an update which breaks off leaves the older snapshot in use.
    cache.set_main(revision);
    return path;
}

fs::path pull(std::string_view text, std::string_view offline_origin, bool takes_projector) {
    const ModelSpec spec = ModelSpec::parse(text);
    const Environment environment = Environment::of_process();
    if (!environment.shows_progress) {
        set_log_sink(write_to_standard_error); // No bar is drawn while there is a sink.
    }
    Cache cache(environment, spec);
    if (environment.offline || !offline_origin.empty()) {
        if (const auto path = find_in_cache(spec, cache)) {
            return *path;
        }
        const std::string missing =
            fmt::format("{} is not in {}, or not whole", text, environment.cache.string());
        throw std::runtime_error(
            offline_origin.empty()
                ? missing + "; unset HF_HUB_OFFLINE to download it"
                : fmt::format("{}, and the setting offline (from {}) forbids downloads", missing,
                              offline_origin));
    }
    try {
        return download(spec, environment, cache, takes_projector);
    } catch (const std::runtime_error &error) {
        if (const auto path = find_in_cache(spec, cache)) {
            log_warning(fmt::format("using the cached copy {}: {}", path->string(), error.what()));
            return *path;
        }
        throw;
    }
}

std::string get_from_server(const std::string &url) {
    constexpr size_t max_answer_bytes = 16 << 20;
    const char *key = std::getenv("BACKPLANE_API_KEY");
    std::string body;
    const Response response =
        Http({.endpoint = url, .token = key ? key : ""})
            .send({.url = url, .receive = [&](const Response &, std::string_view bytes) {
                       if (body.append(bytes).size() > max_answer_bytes) {
                           throw std::runtime_error("its answer is too long");
                       }
                   }});
    if (response.cause != Response::Cause::none) {
        throw std::runtime_error(response.status == 401
                                     ? "it needs a key; give that with --api-key"
                                     : response.failure + "; start one with `backplane serve`, or "
                                                          "name another with --host and --port");
    }
    return body;
}

} // namespace
} // namespace backplane::hub

int main(int argc, char **argv) {
    backplane::prepare_program();
    try {
        if (argc != 3 && argc != 4) {
            throw std::invalid_argument("this program is run by `backplane pull`");
        }
        backplane::hub::exit_when_output_closes();
        fmt::print(
            "{}",
            std::string_view(argv[1]) == "--get"
                ? backplane::hub::get_from_server(argv[2])
                : backplane::hub::pull(argv[1], argv[2], argc == 4 && *argv[3] != '\0').string());
        return 0;
    } catch (const std::invalid_argument &error) {
        fmt::print("{}", error.what());
        return 2;
    } catch (const std::exception &error) {
        fmt::print("{}", error.what());
        return 1;
    }
}
