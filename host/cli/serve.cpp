// host serve, in its helper: answers OpenAI's clients over HTTP.
#include <ctime>
#include <system_error>

#include <fmt/core.h>

#include "api.hpp"
#include "commands.hpp"
#include "device_listing.hpp"
#include "engine_flags.hpp"
#include "file_error.hpp"
#include "log.hpp"
#include "memory_reserve.hpp"
#include "sampling_flags.hpp"
#include "server_process.hpp"
#include "template_flags.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// So many answers share a step on any machine, and more do as far as memory is to spare.
constexpr uint32_t least_sequences_per_step = 64;

constexpr uint32_t max_queue = 65536;

// A stop takes at most this long, which leaves the system time to take the process's memory back.
constexpr std::chrono::milliseconds time_to_exit(1500);

struct ServerFlags {
    explicit ServerFlags(CommandLine &line) : chat(line) {
        line.option("--host", "ADDRESS", host, "Where to listen (default: 127.0.0.1)");
        line.option("--port", "N", port, "The port; 0 takes any that is free (default: 8080)");
        line.add({"--api-key", "KEY", "Ask clients for this key (repeatable)",
                  [this](const std::string &key) {
                      try {
                          access.keys.push_back(server::checked_key(key));
                      } catch (const std::invalid_argument &error) {
                          throw UsageError(error.what());
                      }
                  }});
        line.option("--api-key-file", "FILE", key_files, "A file with one key on each line");
        line.add({"--allow-origin", "ORIGIN",
                  "Let web pages from there call the server; * for all (repeatable)",
                  [this](const std::string &origin) {
                      access.origins.push_back(
                          lower_case(origin.substr(0, origin.find_last_not_of('/') + 1)));
                  }});
        line.option("--allow-host", "NAME", access.hosts,
                    "Without a key, answer to this Host too; * for all (repeatable)");
        line.add({"--max-queue", "N", "Answers that may run or wait at once (default: 1024)",
                  [this](const std::string &text) {
                      queue = CommandLine::parse_value<uint32_t>(text);
                      if (queue == 0 || queue > max_queue) {
                          throw UsageError(fmt::format("it must be 1 to {}", max_queue));
                      }
                  }});
        line.option("-a,--alias", "NAME", alias, "The model's name (default: that of its file)");
        line.option("-n,--n-predict", "N", max_tokens,
                    "The most tokens of any answer (default: -1, no limit)");
    }

    std::string host = "127.0.0.1";
    uint16_t port = 8080;
    server::Access access;
    std::vector<std::filesystem::path> key_files;
    uint32_t queue = 1024;
    std::string alias;
    int64_t max_tokens = -1;
    TemplateFlags chat;
};

server::Access complete_access(const ServerFlags &flags, const Settings &settings,
                               const std::string &address) {
    server::Access access = flags.access;
    for (const std::filesystem::path &file : flags.key_files) {
        std::ranges::move(server::read_key_file(file), std::back_inserter(access.keys));
    }
    constexpr const char *key_variable = "BACKPLANE_API_KEY";
    try {
        if (settings.has_variable(key_variable)) {
            std::string key = server::checked_key(settings.variable(key_variable));
            if (access.keys.empty()) {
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

std::string name_of(const Model &model) {
    const std::filesystem::path path = std::filesystem::absolute(model.path).lexically_normal();
    return (path.has_filename() ? path : path.parent_path()).filename().string();
}

// A model without a template can still continue a text, but a template file that was named must
// work.
void check_template(const OpenedModel &opened, const TemplateFlags &flags) {
    try {
        opened.chat_template();
    } catch (const std::runtime_error &error) {
        if (flags.names_file()) {
            throw;
        }
        log_info(fmt::format("only /v1/completions is served: {}", error.what()));
    }
}

server::ServedModel describe(LoadedModel &loaded, const Registry &registry,
                             const ServerFlags &flags, const SamplingFlags &sampling) {
    const Model &model = loaded.opened().model();
    Json devices = device_listing(registry);
    devices["in_use"] = loaded.engine().device_ids();
    server::ServedModel served{.loaded = loaded,
                               .name = flags.alias.empty() ? name_of(model) : flags.alias,
                               .defaults = sampling.request_for(model),
                               .default_chat_options = flags.chat.options,
                               .devices =
                                   devices.dump(-1, ' ', false, Json::error_handler_t::replace)};
    served.start_time = std::time(nullptr);
    served.defaults.max_tokens =
        flags.max_tokens < 0 ? SIZE_MAX : static_cast<size_t>(flags.max_tokens);
    return served;
}

// A restart cures a lost device, so the server then stops. One whose model's file has changed stays
// up to say so, since a restart could load a file that is only half written.
void handle_failure(const QueueClosed &closed, std::atomic<bool> &has_failed) {
    try {
        std::rethrow_exception(closed.device_failure);
    } catch (const FileError &) {
        log_error(closed.what());
    } catch (...) {
        has_failed = true;
        server::request_stop();
        log_error(closed.what());
    }
}

// Returns once the server has stopped, and whether that was for a failure.
bool serve(server::HttpServer &http, server::ServedModel model, server::Access access) {
    std::atomic<bool> has_failed = false;
    std::optional<server::Api> api;
    server::become_server();
    try {
        api.emplace(http, std::move(model), std::move(access), server::protocol_routes(),
                    [&](const QueueClosed &closed) { handle_failure(closed, has_failed); });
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
    EngineFlags flags(line);
    ServerFlags server_flags(line);
    SamplingFlags sampling(line);
    flags.common.plugins.only_for_default = false; // a route lists every device
    EngineOptions &options = flags.options;
    line.option("--cache-tokens", "N", options.cache_tokens,
                "Tokens that all answers can hold together (default: what memory allows)");
    line.parse();

    // Whatever can fail quickly comes before the model is loaded.
    server::HttpServer http(server_flags.host, server_flags.port);
    server::Access access = complete_access(server_flags, flags.common.settings, http.address());
    const OpenedModel opened(flags.model.load(), server_flags.chat.read_file());
    check_template(opened, server_flags.chat);

    options.sequences = std::min({least_sequences_per_step, server_flags.queue,
                                  options.batch != 0 ? options.batch : UINT32_MAX});
    options.wanted_sequences = server_flags.queue;
    options.shares_cache = true;
    options.candidates = BP_MAX_TOP_K;
    RunningModel running = flags.start(opened.model());
    {
        LoadedModel loaded(opened, running.engine(), server_flags.queue);
        if (serve(http, describe(loaded, running.registry(), server_flags, sampling),
                  std::move(access))) {
            throw std::runtime_error("the server has stopped, so that it can be started again");
        }
    }
    running.finish();
}

} // namespace backplane
