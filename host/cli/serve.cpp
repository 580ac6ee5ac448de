// host serve, in its helper: answers clients over HTTP.
#include <system_error>

#include <fmt/core.h>

#include "api.hpp"
#include "commands.hpp"
#include "file_error.hpp"
#include "installation.hpp"
#include "llama_options.hpp"
#include "log.hpp"
#include "memory_reserve.hpp"
#include "page.hpp"
#include "served_models.hpp"
#include "server_process.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// A stop takes at most this long, which leaves the system time to take the process's memory back.
constexpr std::chrono::milliseconds time_to_exit(1500);

// A server of several models unloads one that nobody has used for this long.
constexpr ModelPool::Seconds default_keep_alive = std::chrono::minutes(30);

struct ServerFlags {
    explicit ServerFlags(CommandLine &line) {
        line.option("--host", "ADDRESS", host, "Where to listen (default: 127.0.0.1)");
        line.option("--port", "N", port, "The port; 0 takes any that is free (default: 8080)");
        line.add({"--api-key", "KEY,...", "Ask clients for one of these keys (repeatable)",
                  [this](const std::string &list) {
                      try {
                          std::ranges::move(server::read_key_list(list),
                                            std::back_inserter(access.keys));
                      } catch (const std::invalid_argument &error) {
                          throw UsageError(error.what());
                      }
                  }});
        line.option("--api-key-file", "FILE", key_files, "A file with one key on each line");
        line.add({"--allow-origin,--cors-origins", "ORIGIN,...",
                  "Let web pages from there call the server; * for all (repeatable)",
                  [this](const std::string &list) {
                      for (const std::string &origin : split_list(list, ',')) {
                          access.origins.push_back(
                              lower_case(origin.substr(0, origin.find_last_not_of('/') + 1)));
                      }
                  }});
        line.option("--allow-host", "NAME", access.hosts,
                    "Without a key, answer to this Host too; * for all (repeatable)");
        line.flag("--no-webui", has_no_page, "Serve no page at /");
        line.option("--models-max", "N", max_models,
                    "The most models that are loaded at once (default: 0, as many as fit)");
        line.option("--keep-alive,--sleep-idle-seconds", "SECONDS", keep_alive,
                    "Unload a model after so long without a request; -1 for never (default: "
                    "1800, or never for a single model)");
    }

    std::string host = "127.0.0.1";
    uint16_t port = 8080;
    server::Access access;
    std::vector<std::filesystem::path> key_files;
    bool has_no_page = false;
    size_t max_models = 0;
    std::optional<double> keep_alive;
};

// Keys among the arguments take the place of BACKPLANE_API_KEY. Those of llama.cpp's variables,
// which may be set for another program, only join it.
server::Access complete_access(const ServerFlags &flags, bool has_key_argument,
                               const Settings &settings, const std::string &address) {
    server::Access access = flags.access;
    for (const std::filesystem::path &file : flags.key_files) {
        std::ranges::move(server::read_key_file(file), std::back_inserter(access.keys));
    }
    constexpr const char *key_variable = "BACKPLANE_API_KEY";
    try {
        if (settings.has_variable(key_variable)) {
            std::string key = server::checked_key(settings.variable(key_variable));
            if (!has_key_argument) {
                access.keys.push_back(std::move(key));
            }
        }
    } catch (const std::invalid_argument &error) {
        throw UsageError(
            fmt::format("{}: {}; correct the variable, or unset it", key_variable, error.what()));
    }

    // The Host is checked only where nothing but the address keeps others out.
    const bool is_local = server::is_loopback_address(address);
    access.hosts.push_back(is_local && access.keys.empty() ? flags.host : "*");
    std::ranges::move(settings.words("server.allowed_hosts"), std::back_inserter(access.hosts));
    if (!is_local && access.keys.empty()) {
        log_warning(
            fmt::format("anyone who can reach {} may use the server; see --api-key", flags.host));
    }
    return access;
}

// A restart cures a lost device, so the server then stops. A single model whose file has changed
// stays to say so, since a restart could load a file that is only half written. One of several that
// fails for any reason of its own is only unloaded.
void handle_failure(const QueueClosed &closed, bool is_only_model, std::atomic<bool> &has_failed) {
    bool stops = is_only_model;
    try {
        std::rethrow_exception(closed.device_failure);
    } catch (const FileError &) {
        stops = false;
    } catch (const DeviceError &error) {
        stops = stops || error.status() != BP_OUT_OF_MEMORY;
    } catch (...) {
        stops = is_only_model;
    }
    if (stops) {
        has_failed = true;
        server::request_stop();
    }
    log_error(closed.what());
}

// Returns once the server has stopped, and whether that was for a failure.
bool serve(server::HttpServer &http, ModelPool &pool, server::Access access,
           std::vector<server::Route> routes) {
    std::atomic<bool> has_failed = false;
    std::optional<server::Api> api;
    server::become_server();
    try {
        api.emplace(http, pool, std::move(access), std::move(routes),
                    [&](const QueueClosed &closed) {
                        handle_failure(closed, pool.only_model().has_value(), has_failed);
                    });
    } catch (const std::system_error &error) {
        throw std::runtime_error(
            fmt::format("cannot start the server's threads: {}; raise the limit on processes or "
                        "memory (ulimit -u, ulimit -v, or the container's)",
                        error.code().message()));
    }
    server::keep_memory_reserve();
    log_info("listening on " + http.url());
    server::wait_for_stop_request();

    // A long step, a lost device or a blocked log could hold any of what follows up.
    server::exit_after(time_to_exit, has_failed ? EXIT_FAILURE : EXIT_SUCCESS);
    api.reset();
    return has_failed;
}

} // namespace

void serve_command(CommandLine &line) {
    ServingFlags flags(line);
    ServerFlags server_flags(line);
    add_llama_options(line);
    line.parse();
    const bool is_single = flags.engine.model.names_model() && !flags.engine.model.names_folder();
    if (flags.engine.cluster.rank && (!is_single || server_flags.keep_alive >= 0)) {
        throw UsageError("a cluster keeps one model loaded; name it with -m, and leave out "
                         "--models-dir and --keep-alive");
    }
    if (!is_single && (flags.engine.locate_draft || flags.engine.profile)) {
        throw UsageError("-md and --profile are for a single model; name it with -m, and leave out "
                         "--models-dir");
    }
    const ModelPool::Limits limits{
        .max_models = server_flags.max_models == 0 ? SIZE_MAX : server_flags.max_models,
        .keep_alive = ModelPool::Seconds(
            server_flags.keep_alive.value_or(is_single ? -1 : default_keep_alive.count()))};

    // Whatever can fail quickly comes before a model is loaded.
    server::HttpServer http(server_flags.host, server_flags.port);
    server::Access access =
        complete_access(server_flags, line.has("--api-key") || line.has("--api-key-file"),
                        flags.engine.common.settings, http.address());
    ServedModels models(flags, is_single);
    const std::unique_ptr<ModelPool> pool = models.make_pool(limits);

    std::vector<server::Route> routes = server::protocol_routes();
    routes.push_back(
        {.method = "GET", .path = "/devices", .answer = [&](const server::PlainCall &) {
             return server::HttpResponse{models.describe_devices(*pool)};
         }});
    if (!server_flags.has_no_page) {
        std::ranges::move(server::page_routes(installation_prefix() / "share/backplane/page"),
                          std::back_inserter(routes));
    }
    if (serve(http, *pool, std::move(access), std::move(routes))) {
        throw std::runtime_error("the server has stopped, so that it can be started again");
    }
    pool->unload_all();
}

} // namespace backplane
