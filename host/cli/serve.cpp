// host serve, in its helper: answers OpenAI's clients over HTTP.
#include <fmt/core.h>

#include "api.hpp"
#include "commands.hpp"
#include "device_listing.hpp"
#include "engine_flags.hpp"
#include "log.hpp"
#include "sampling_flags.hpp"
#include "stop_signal.hpp"
#include "template_flags.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// More would gain little, since a step of this many is bound by arithmetic on any device.
constexpr uint32_t most_sequences_in_a_step = 64;

constexpr uint32_t longest_queue = 4096;

// Beside one for each place in the queue, so that refusals and /health need not wait.
constexpr size_t spare_threads = 32;

struct ServerFlags {
    explicit ServerFlags(CommandLine &line) : chat(line) {
        line.option("--host", "ADDRESS", host, "Where to listen (default: 127.0.0.1)");
        line.option("--port", "N", port, "The port; 0 takes any that is free (default: 8080)");
        line.add({"--api-key", "KEY", "Ask clients for this key (repeatable)",
                  [this](const std::string &key) {
                      if (key.empty()) {
                          throw UsageError("a key cannot be empty");
                      }
                      access.keys.push_back(key);
                  }});
        line.option("--api-key-file", "FILE", key_files, "A file with one key on each line");
        line.add({"--allow-origin", "ORIGIN",
                  "Let web pages from there call the server; * for all (repeatable)",
                  [this](const std::string &origin) {
                      access.origins.push_back(
                          lower_case(origin.substr(0, origin.find_last_not_of('/') + 1)));
                  }});
        line.add({"--max-queue", "N", "Answers that may run or wait at once (default: 256)",
                  [this](const std::string &text) {
                      queue = CommandLine::parse_value<uint32_t>(text);
                      if (queue == 0 || queue > longest_queue) {
                          throw UsageError(fmt::format("it must be 1 to {}", longest_queue));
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
    uint32_t queue = 256;
    std::string alias;
    int64_t max_tokens = -1;
    TemplateFlags chat;
};

server::Access complete_access(const ServerFlags &flags, const Settings &settings) {
    server::Access access = flags.access;
    for (const std::filesystem::path &file : flags.key_files) {
        std::ranges::move(server::read_key_file(file), std::back_inserter(access.keys));
    }
    if (std::string key = settings.variable("BACKPLANE_API_KEY");
        access.keys.empty() && !key.empty()) {
        access.keys.push_back(std::move(key));
    }
    const std::string &host = flags.host;
    if (access.keys.empty() && !host.starts_with("127.") && host != "::1" && host != "localhost") {
        log_warning(fmt::format("anyone who can reach {} may use the server; see --api-key", host));
    }
    return access;
}

std::string name_of(const Model &model) {
    const std::filesystem::path path = std::filesystem::absolute(model.path).lexically_normal();
    return (path.has_filename() ? path : path.parent_path()).filename().string();
}

// All but what the engine decides.
server::ServedModel describe(const Model &model, const ServerFlags &flags,
                             const SamplingFlags &sampling) {
    const Tokenizer tokenizer(model.metadata);
    server::ServedModel served{
        .name = flags.alias.empty() ? name_of(model) : flags.alias,
        .tokenizer = tokenizer,
        .default_chat_options = flags.chat.options,
        .default_sampling = [&sampling, tokenizer] { return sampling.options(tokenizer); },
        .most_answer_tokens =
            flags.max_tokens < 0 ? SIZE_MAX : static_cast<size_t>(flags.max_tokens)};
    for (int32_t id = 0; static_cast<size_t>(id) < tokenizer.size(); ++id) {
        served.longest_token = std::max(served.longest_token, tokenizer.spelling(id).size());
        if (tokenizer.ends_generation(id)) {
            served.end_tokens.push_back(id);
        }
    }

    try {
        served.chat_template = flags.chat.load(model.metadata, tokenizer);
    } catch (const std::runtime_error &error) {
        if (flags.chat.names_file()) {
            throw;
        }
        served.why_no_template = error.what();
        log_info(fmt::format("only /v1/completions is served: {}", error.what()));
    }
    return served;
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

    // What can fail quickly comes before the model is loaded.
    server::Access access = complete_access(server_flags, flags.common.settings);
    server::HttpServer http(server_flags.host, server_flags.port);
    const Model model = flags.model.load();
    server::ServedModel served = describe(model, server_flags, sampling);

    options.sequences = std::min({most_sequences_in_a_step, server_flags.queue,
                                  options.batch != 0 ? options.batch : UINT32_MAX});
    options.shares_cache = true;
    options.candidates = BP_MAX_TOP_K;
    RunningModel running = flags.start(model);
    {
        Engine &engine = running.engine();
        served.context = engine.context();
        served.vocabulary_size = engine.vocabulary_size();
        Json devices = device_listing(running.registry());
        devices["in_use"] = engine.device_ids();
        served.devices = devices.dump(-1, ' ', false, Json::error_handler_t::replace);

        server::Api api(engine, std::move(served), std::move(access), server_flags.queue);
        server::catch_stop_signals();
        http.start([&api](const server::HttpRequest &request) { return api.answer(request); },
                   server_flags.queue + spare_threads);
        log_info("listening on " + http.url());

        server::wait_for_stop_signal();
        api.stop();
        http.stop();
    }
    running.finish();
}

} // namespace backplane
