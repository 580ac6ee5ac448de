// Does with one plugin what the host is about to do, and dies of it in the host's place.
// probe_protocol.hpp has its arguments and messages.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "child_process.hpp"
#include "known_answer.hpp"
#include "probe_protocol.hpp"
#include "registration.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

namespace protocol = probe_protocol;

// A plugin that is quicker than this is cheap to probe every time.
constexpr std::chrono::milliseconds worth_remembering(20);

HostServices services_of(const Parent &parent, uint32_t wanted_kinds) {
    return {.wanted_kinds = wanted_kinds,
            .setting = [&](const std::string &key) -> std::optional<std::string> {
                parent.send({protocol::setting, key});
                const Message answer = parent.receive();
                return answer.size() == 2 ? std::optional(answer[1]) : std::nullopt;
            },
            .log = [](uint32_t, const std::string &) {}, // the host hears it from its own call
            .loaded = [&] { parent.send({protocol::stage, stages::registering}); }};
}

void try_plugin(const Parent &parent, const PluginSource &source, uint32_t wanted_kinds,
                std::optional<size_t> device) {
    const auto start = std::chrono::steady_clock::now();
    parent.send({protocol::stage, stages::loading});
    const Registration registration(source, services_of(parent, wanted_kinds));

    const bool has_device = device.value_or(0) < registration.devices().size();
    if (device && has_device) {
        parent.send({protocol::stage, stages::computing});
        known_answer_failure(registration.devices()[*device]);
    }
    if (has_device && std::chrono::steady_clock::now() - start > worth_remembering) {
        for (const std::string &library : loaded_libraries()) {
            parent.send({protocol::library, library});
        }
    }
    parent.send({protocol::stage, stages::shutting_down});
}

} // namespace
} // namespace backplane

int main(int argc, char **argv) {
    using namespace backplane;
    if (argc != 3 && argc != 4) {
        std::fputs("This program is Backplane's own. To try a plugin, use check-plugin.\n", stderr);
        return 2;
    }
    const Parent parent;
    try {
        try_plugin(parent, {argv[1]}, std::stoul(argv[2]),
                   argc == 4 ? std::optional<size_t>(std::stoul(argv[3])) : std::nullopt);
    } catch (...) {
        parent.send({probe_protocol::threw, current_exception_text()});
        std::_Exit(1);
    }
    parent.send({probe_protocol::done});
    return 0; // the plugin's destructors run next, and a crash there counts too
}
