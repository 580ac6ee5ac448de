#include "worker.hpp"

#include <array>
#include <optional>

#include <fmt/format.h>

#include "log.hpp"
#include "process_watch.hpp"
#include "registry.hpp"

namespace backplane::check {
namespace {

// Leads standard output and standard error into a file. What goes through the log is held back.
class OutputCapture {
public:
    OutputCapture() : file_(open_scratch_file()) {
        if (!file_) {
            throw std::runtime_error("cannot make a temporary file for what the plugin prints");
        }
        set_log_sink(
            [this](LogLevel level, std::string_view text) { log_.emplace_back(level, text); });
        std::fflush(nullptr);
        for (const int stream : {1, 2}) {
            saved_[stream] = copy_descriptor(stream);
            copy_descriptor(fileno(file_), stream);
        }
    }

    ~OutputCapture() {
        std::fflush(nullptr);
        for (const int stream : {1, 2}) {
            copy_descriptor(saved_[stream], stream);
            close_descriptor(saved_[stream]);
        }
        std::fclose(file_);
        set_log_sink({});
        for (const auto &[level, text] : log_) {
            write_to_standard_error(level, text);
        }
    }

    OutputCapture(const OutputCapture &) = delete;
    OutputCapture &operator=(const OutputCapture &) = delete;

    CaseResult verdict() const {
        std::fflush(nullptr);
        std::rewind(file_);
        std::array<char, 100> line{};
        if (!std::fgets(line.data(), line.size(), file_)) {
            return {};
        }
        const std::string_view text = line.data();
        return {"", Outcome::failed,
                fmt::format("it or its driver prints, where it should use host->log: \"{}\"",
                            text.substr(0, text.find_first_of("\r\n")))};
    }

private:
    std::FILE *file_;
    std::array<int, 3> saved_{}; // by descriptor
    std::vector<std::pair<LogLevel, std::string>> log_;
};

// Takes each device through every operation, every optional call and an error.
void exercise(const Registry &registry, uint32_t thread_count) {
    for (const char *filter : {"in every kind of step", "claim", "error", "attention copy_page"}) {
        for (const Device &device : registry.devices()) {
            run_conformance(device, {filter, thread_count}, [](const CaseResult &) {});
        }
    }
}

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

    std::optional<OutputCapture> capture;
    if (options.name == silence_case && skipped == 0) {
        capture.emplace();
    }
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
            if (test.applies(device) && is_due()) {
                send({begins, test.name, device.id,
                      device.plugin_name + ": " + device.info.description});
                finish(test.run(device, options.thread_count));
            }
        }
    }
    if (!registry->devices().empty() && capture) {
        send({begins, silence_case, "", stem});
        exercise(*registry, options.thread_count);
        registry.reset();
        finish(capture->verdict());
    } else if (!registry->devices().empty() && options.selects(reloading_case) && is_due()) {
        send({begins, reloading_case, "", stem});
        const size_t count = registry->devices().size();
        registry.reset();
        registry = open();
        finish(judge_again(*registry, count));
    }
    send({begins, leaving_case, "", stem}); // which only the supervisor sees the end of
}

} // namespace backplane::check
