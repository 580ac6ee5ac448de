// pull OWNER/REPO[:QUANT] ORIGIN: the helper behind `host pull` and -hf. ORIGIN is empty, or says
// where the setting `offline` was switched on.
//
// Standard output is the answer to the host: the model's path with exit status 0, and otherwise
// the error, with 2 for wrong usage and 1 for the rest. Progress goes to standard error.
#include <fmt/core.h>

#include "hub.hpp"
#include "log.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> find_in_cache(const ModelSpec &spec, const Cache &cache) {
    if (const auto revision = cache.main_revision()) {
        if (const Selection selection = select_files(spec, revision->files);
            !selection.files.empty()) {
            return cache.path_of(revision->commit, selection.model);
        }
    }
    return std::nullopt;
}

fs::path download(const ModelSpec &spec, const Environment &environment, const Cache &cache) {
    Hub hub(environment, spec);
    const Revision revision = hub.main_revision();
    const Selection selection = select_files(spec, revision.files);
    if (selection.files.empty()) {
        throw std::runtime_error(explain_empty_selection(spec, revision.files));
    }
    for (const std::string &file : selection.files) {
        hub.fetch(revision.commit, file, cache);
    }
    // Last, so that an update which breaks off leaves the older, whole snapshot in use.
    cache.set_main(revision.commit);
    return cache.path_of(revision.commit, selection.model);
}

fs::path pull(std::string_view text, std::string_view offline_origin) {
    const ModelSpec spec = ModelSpec::parse(text);
    const Environment environment = Environment::of_process();
    const Cache cache(environment.cache, spec);
    if (environment.offline || !offline_origin.empty()) {
        if (const auto path = find_in_cache(spec, cache)) {
            return *path;
        }
        const std::string missing =
            fmt::format("{} is not in {}", text, environment.cache.string());
        throw std::runtime_error(
            offline_origin.empty()
                ? missing + "; unset HF_HUB_OFFLINE to download it"
                : fmt::format("{}, and the setting offline (from {}) forbids downloads", missing,
                              offline_origin));
    }
    try {
        return download(spec, environment, cache);
    } catch (const Unreachable &error) {
        if (const auto path = find_in_cache(spec, cache)) {
            log_warning(fmt::format("using the cached copy: {}", error.what()));
            return *path;
        }
        throw;
    }
}

} // namespace
} // namespace backplane::hub

int main(int argc, char **argv) {
    try {
        if (argc != 3) {
            throw std::invalid_argument("this program is run by `backplane pull`");
        }
        fmt::print("{}", backplane::hub::pull(argv[1], argv[2]).string());
        return 0;
    } catch (const std::invalid_argument &error) {
        fmt::print("{}", error.what());
        return 2;
    } catch (const std::exception &error) {
        fmt::print("{}", error.what());
        return 1;
    }
}
