// Does with one plugin what the host is about to do, and dies of it in the host's place.
// probe_protocol.hpp has its arguments and messages.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

#include "child_process.hpp"
#include "device_sketch.hpp"
#include "known_answer.hpp"
#include "plugin_names.hpp"
#include "probe_protocol.hpp"
#include "registration.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

namespace protocol = probe_protocol;

std::atomic<bool> has_warned = false;

// A driver can break while the machine is up, so one that is quick is probed every time. A plugin
// for the processor alone has none.
bool is_worth_remembering(const Registration &registration,
                          std::chrono::steady_clock::duration time_taken) {
    constexpr std::chrono::milliseconds quick(20);
    return time_taken > quick || std::ranges::all_of(registration.devices(), &Device::is_cpu);
}

HostServices services_of(const Parent &parent, uint32_t wanted_kinds) {
    return {.wanted_kinds = wanted_kinds,
            .setting = [&](const std::string &key) -> std::optional<std::string> {
                parent.send({protocol::setting, key});
                const Message answer = parent.receive();
                return answer.size() == 2 ? std::optional(answer[1]) : std::nullopt;
            },
            .log =
                [](uint32_t level, const std::string &) { // the host hears it from its own call
                    if (level == BP_LOG_WARNING) {
                        has_warned = true;
                    }
                },
            .loaded = [&] { parent.send({protocol::stage, stages::registering}); }};
}

// Most machines lack the instructions of some variant. That it declines without harm can be
// remembered; the host still asks it why.
bool is_declining_variant(const PluginSource &source, const Registration &registration) {
    return is_cpu_variant(source.name()) && registration.verdict().status == PluginStatus::declined;
}

void try_plugin(const Parent &parent, const PluginSource &source, uint32_t wanted_kinds,
                std::optional<size_t> device) {
    const auto start = std::chrono::steady_clock::now();
    parent.send({protocol::stage, stages::loading});
    const Registration registration(source, services_of(parent, wanted_kinds));
    if (!has_warned) {
        Message sketches = sketches_of(registration.devices());
        sketches.insert(sketches.begin(), protocol::devices);
        parent.send(sketches);
    }

    const bool has_device = device.value_or(0) < registration.devices().size();
    if (device && has_device) {
        parent.send({protocol::stage, stages::computing});
        known_answer_failure(registration.devices()[*device]);
    }
    if (has_device ? is_worth_remembering(registration, std::chrono::steady_clock::now() - start)
                   : is_declining_variant(source, registration)) {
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
