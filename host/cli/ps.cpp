// host ps: asks a server which models it has loaded.
#include <algorithm>

#include <fmt/format.h>

#include "commands.hpp"
#include "helper_program.hpp"
#include "json_output.hpp"
#include "local_models.hpp"
#include "variables.hpp"

namespace backplane {
namespace {

std::string server_url(std::string host, uint16_t port) {
    if (host.find("://") != std::string::npos) {
        return host.erase(host.find_last_not_of('/') + 1);
    }
    // A server that listens on every address is reached by the loopback.
    host = host == "0.0.0.0" ? "127.0.0.1" : host == "::" ? "::1" : host;
    const bool needs_brackets = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
    const bool has_port = std::ranges::count(host, ':') == 1;
    return "http://" + (needs_brackets ? '[' + host + ']' : host) +
           (has_port ? "" : fmt::format(":{}", port));
}

std::vector<std::string> row_of(const Json &model) {
    const Json left = model.value("expires_in", Json());
    return {model.at("name").get<std::string>(),
            size_text(model.at("size").get<uint64_t>()),
            fmt::format("{}", fmt::join(model.value("devices", std::vector<std::string>()), ",")),
            std::to_string(model.value("context_length", 0)),
            std::to_string(model.value("requests", 0)),
            left.is_null() ? "never" : fmt::format("after {} s idle", left.get<int64_t>())};
}

} // namespace

void ps_command(CommandLine &line) {
    CommonOptions common(line);
    std::string host = "127.0.0.1";
    uint16_t port = 8080;
    std::string key;
    line.option("--host", "ADDRESS", host, "The server's address or URL (default: 127.0.0.1)");
    line.option("--port", "N", port, "Its port (default: 8080)");
    line.option("--api-key", "KEY", key, "Its key (default: BACKPLANE_API_KEY or LLAMA_API_KEY)");
    line.find("--host")->variables = {"LLAMA_ARG_HOST"};
    line.find("--port")->variables = {"LLAMA_ARG_PORT"};
    line.find("--api-key")->variables = {"BACKPLANE_API_KEY", "LLAMA_API_KEY"};
    line.parse();

    const std::string url = server_url(host, port);
    set_variable("BACKPLANE_API_KEY", key);
    const auto [status, output] = run_helper("pull", {"--get", url + "/api/ps"});
    if (status != 0) {
        throw std::runtime_error(fmt::format("cannot ask the server at {}: {}", url, output));
    }
    try {
        const Json answer = Json::parse(output);
        std::vector<std::vector<std::string>> rows = {
            {"NAME", "MEMORY", "DEVICES", "CONTEXT", "REQUESTS", "UNLOADS"}};
        std::ranges::transform(answer.at("models"), std::back_inserter(rows), row_of);
        if (common.json) {
            print_json(answer);
        } else {
            print_columns(rows);
        }
    } catch (const Json::exception &) {
        throw std::runtime_error(
            fmt::format("what answers at {} is not a server of ours; see --host and --port", url));
    }
}

} // namespace backplane
