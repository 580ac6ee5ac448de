#include "loaded_plugin.hpp"

#include <algorithm>
#include <future>
#include <system_error>
#include <thread>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include "child_process.hpp"
#include "crash_trap.hpp"
#include "device_sketch.hpp"
#include "known_answer.hpp"
#include "log.hpp"
#include "plugin_defects.hpp"
#include "probe.hpp"
#include "probe_protocol.hpp"
#include "registration.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// Runs a stage of a plugin on a thread of its own. A driver may have turned faulty since its probe,
// so a crash or a hang there gives a verdict instead. That thread is then left behind, and so the
// work must own all that it uses.
template <typename Work>
auto run_apart(const std::string &name, std::string_view stage, double seconds, Work work)
    -> std::variant<decltype(work()), Verdict> {
    struct Job {
        std::packaged_task<decltype(work())()> task;
        std::atomic<const char *> crash = nullptr;
    };
    const std::shared_ptr<Job> job(new Job{decltype(Job::task)(std::move(work))});
    auto result = job->task.get_future();
    std::thread thread;
    try {
        thread = std::thread([job] {
            const CrashTrap trap(job->crash);
            job->task();
        });
    } catch (const std::system_error &) {
        job->task(); // a sandbox that allows no child may allow no thread either
        return result.get();
    }

    // A thread that crashes can wake nobody.
    constexpr std::chrono::milliseconds between_looks(10);
    const Deadline deadline = deadline_in(seconds);
    while (result.wait_for(between_looks) == std::future_status::timeout) {
        if (const char *crash = job->crash; crash || Deadline::clock::now() >= deadline) {
            thread.detach();
            return crash ? crash_verdict(name, fmt::format("it {} {}", crash, stage))
                         : timeout_verdict(name, stage, seconds);
        }
    }
    thread.join();
    return result.get();
}

Verdict disabled(const Settings &settings) {
    return {
        PluginStatus::disabled,
        fmt::format("plugins.disable names it (from {})", settings.find("plugins.disable")->origin),
        "to use it, take it out of that setting"};
}

} // namespace

class LoadedPlugin::Log {
public:
    explicit Log(std::string name) : name_(std::move(name)) {}

    void write(uint32_t level, const std::string &message) {
        const std::string line = fmt::format("{}: {}", name_, message);
        const std::lock_guard lock(mutex_);
        if (level != BP_LOG_WARNING) {
            log_verbose(line);
        } else if (is_holding_) {
            held_.push_back(line);
        } else {
            log_warning(line);
        }
    }

    std::vector<std::string> release() {
        const std::lock_guard lock(mutex_);
        is_holding_ = false;
        return std::exchange(held_, {});
    }

private:
    std::string name_;
    std::mutex mutex_;
    bool is_holding_ = true;
    std::vector<std::string> held_;
};

LoadedPlugin::LoadedPlugin(PluginSource source, Settings settings, uint32_t wanted_kinds)
    : source_(std::move(source)), settings_(std::move(settings)), wanted_kinds_(wanted_kinds),
      name_(source_.name()), log_(std::make_shared<Log>(name_)) {
    if (is_disabled_as(name_) || is_disabled_as(path().stem().string()) ||
        is_disabled_as(path().filename().string())) {
        verdict_ = disabled(settings_);
    }
}

LoadedPlugin::~LoadedPlugin() = default;

bool LoadedPlugin::is_disabled_as(const std::string &name) const {
    return std::ranges::count(settings_.words("plugins.disable"), lower_case(name), lower_case) > 0;
}

void LoadedPlugin::probe() {
    if (is_active() && !source_.entry) {
        verdict_ = objection_to(path()).value_or(verdict_);
    }
    if (!is_active()) {
        return;
    }
    probe_ = std::make_unique<Probe>(source_, settings_, wanted_kinds_);
    verdict_ = probe_->harm().value_or(verdict_);
    is_waiting_ = is_active();
    if (const auto &sketches = probe_->sketches()) {
        sketched_ = std::make_unique<SketchedDevices>(*sketches);
    }
}

bool LoadedPlugin::needs_no_card() const {
    return sketched_ && std::ranges::all_of(sketched_->devices(), &Device::is_cpu);
}

const std::vector<Device> &LoadedPlugin::expected_devices() const {
    return is_waiting_ && sketched_ ? sketched_->devices() : devices_;
}

void LoadedPlugin::leave_unloaded() {
    is_waiting_ = false;
    verdict_ = {PluginStatus::superseded, "none of its devices would be chosen",
                fmt::format("--device {} uses it all the same", name_)};
    log_verbose(fmt::format("{} is not loaded: {}", path().filename().string(), verdict_.reason));
    probe_->confirm();
}

void LoadedPlugin::load() {
    if (!std::exchange(is_waiting_, false)) {
        return;
    }
    const HostServices services = {
        .wanted_kinds = wanted_kinds_,
        .setting = [settings = settings_](const std::string &key) -> std::optional<std::string> {
            const std::optional<Setting> found = settings.find(key);
            return found ? std::optional(found->text) : std::nullopt;
        },
        .log = [log = log_](uint32_t level, const std::string &text) { log->write(level, text); }};
    const double seconds = settings_.seconds("plugins.timeout");
    try {
        auto outcome = run_apart(name_, stages::registering, seconds, [source = source_, services] {
            return std::make_shared<Registration>(source, services);
        });
        if (const auto *failure = std::get_if<Verdict>(&outcome)) {
            verdict_ = *failure;
            return;
        }
        registration_ = std::get<0>(std::move(outcome));
    } catch (...) {
        verdict_ = crash_verdict(
            name_, fmt::format("it {} {}", current_exception_text(), stages::registering));
        return;
    }

    name_ = registration_->name();
    verdict_ = registration_->verdict();
    devices_ = registration_->devices();
    if (is_disabled_as(name_)) {
        withdraw_all(disabled(settings_));
    } else if (sketched_ ? probe_->sketches() == sketches_of(devices_) : is_active()) {
        probe_->confirm();
    }
}

bool LoadedPlugin::offers(const Device &device) const {
    return !devices_.empty() && devices_.front().plugin == device.plugin;
}

void LoadedPlugin::withdraw(const Device &device) {
    std::erase_if(devices_, [&](const Device &own) { return own.handle == device.handle; });
}

void LoadedPlugin::withdraw_all(Verdict verdict) {
    devices_.clear();
    verdict_ = std::move(verdict);
}

std::vector<std::string> LoadedPlugin::take_warnings() {
    std::vector<std::string> warnings = log_->release();
    has_warned_ |= !warnings.empty();
    return warnings;
}

std::optional<Verdict> LoadedPlugin::verify(const Device &device) const {
    if (!settings_.boolean("plugins.verify")) {
        return std::nullopt;
    }
    const std::lock_guard lock(mutex_);
    if (!answers_.contains(device.handle)) {
        answers_[device.handle] = compute_known_answer(device);
    }
    return answers_[device.handle];
}

std::optional<Verdict> LoadedPlugin::compute_known_answer(const Device &device) const {
    const std::vector<Device> &offered = registration_->devices();
    const auto place = std::ranges::find(offered, device.handle, &Device::handle);
    const Probe probe(source_, settings_, wanted_kinds_, place - offered.begin());
    if (probe.harm()) {
        return probe.harm();
    }

    const double seconds = settings_.seconds("plugins.timeout");
    const auto outcome =
        run_apart(name_, stages::computing, seconds,
                  [device, alive = registration_] { return known_answer_failure(device); });
    if (const auto *harm = std::get_if<Verdict>(&outcome)) {
        return *harm;
    }
    if (const std::optional<std::string> &failure = std::get<0>(outcome)) {
        return Verdict{PluginStatus::invalid, "it fails to compute a known answer: " + *failure,
                       fmt::format("update the plugin or its driver; `check-plugin {}` tells more",
                                   path().string())};
    }
    probe.confirm();
    return std::nullopt;
}

} // namespace backplane
