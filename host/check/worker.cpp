#include "worker.hpp"

#include <optional>

#include <fmt/format.h>

#include "registry.hpp"

namespace backplane::check {
namespace {

CaseResult judge_again(const Registry &registry, size_t former_count) {
    if (registry.devices().size() != former_count) {
        return {"", Outcome::failed,
                fmt::format("it had {} devices, and now has {}: {}", former_count,
                            registry.devices().size(),
                            registry.plugins().front()->verdict().reason)};
    }
    const std::optional<Verdict> failure = registry.verify(registry.devices().front());
    return failure ? CaseResult{"", Outcome::failed, failure->reason} : CaseResult{};
}

} // namespace

void Worker::run(size_t skipped) const {
    const auto is_due = [&] { return skipped == 0 || (--skipped, false); };
    const auto open = [&] {
        return Registry(settings, {.files = {file}, .linked = {}, .scan_directories = false});
    };
    const auto finish = [&](const CaseResult &result) {
        send({ends, std::to_string(static_cast<int>(result.outcome)), result.reason,
              fmt::to_string(result.error_share)});
    };
    const std::string stem = file.stem().string();

    send({begins, loading_case, "", stem});
    std::optional<Registry> registry = open();
    if (const Verdict verdict = registry->plugins().front()->verdict(); verdict.is_fault()) {
        finish({"", Outcome::failed, verdict.reason});
    } else if (registry->devices().empty()) {
        send({refuses, verdict.text()});
        return;
    } else {
        finish({});
    }

    const std::vector<DeviceCase> cases = device_cases(options);
    for (const Device &device : registry->devices()) {
        for (const DeviceCase &test : cases) {
            if (is_due()) {
                send({begins, test.name, device.id,
                      device.plugin_name + ": " + device.info.description});
                finish(test.run(device, options.thread_count));
            }
        }
    }
    if (!registry->devices().empty() && options.selects(reloading_case) && is_due()) {
        send({begins, reloading_case, "", stem});
        const size_t count = registry->devices().size();
        registry.reset();
        registry = open();
        finish(judge_again(*registry, count));
    }
    send({begins, leaving_case, "", stem}); // which only the supervisor sees the end of
}

} // namespace backplane::check
