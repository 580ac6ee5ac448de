// Versions, the log, plugins and devices.
#include <mutex>

#include "boundary.hpp"
#include "handles.hpp"
#include "log.hpp"
#include "release.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

// Messages go to standard error until a sink takes them.
void silence_once() {
    static std::once_flag once;
    std::call_once(once, [] { set_log_sink([](LogLevel, std::string_view) {}); });
}

uint32_t public_level(LogLevel level) {
    if (level == LogLevel::verbose) {
        return BP_LOG_DEBUG;
    }
    return level == LogLevel::info ? BP_LOG_INFO : BP_LOG_WARNING;
}

} // namespace

bp_runtime::bp_runtime(const bp_runtime_options &options)
    : settings(Settings::from_process_environment(read_strings(options.settings))),
      registry(std::make_shared<const Registry>(
          settings,
          RegistryOptions{.wanted_kinds = options.kinds != 0 ? options.kinds : all_device_kinds})) {
    settings.warn_of_mistyped_plugin_keys();
    const auto keep = [this](std::string_view text) { return texts.emplace_back(text).c_str(); };
    for (const Device &device : registry->devices()) {
        devices.push_back({.struct_size = sizeof(bp_device_info),
                           .kind = device.info.kind,
                           .id = device.id.c_str(),
                           .plugin = device.plugin_name.c_str(),
                           .description = or_empty(device.info.description),
                           .same_as = device.same_as.c_str(),
                           .memory_total = device.info.memory_total,
                           .memory_free = device.info.memory_free,
                           .is_default = device.is_default});
    }
    for (const auto &plugin : registry->plugins()) {
        plugins.push_back({.struct_size = sizeof(bp_plugin_info),
                           .name = keep(plugin->name()),
                           .path = keep(plugin->path().string()),
                           .status = keep(status_name(plugin->verdict().status)),
                           .reason = keep(plugin->verdict().reason),
                           .hint = keep(plugin->verdict().hint)});
    }
}

uint32_t bp_api_version(void) {
    return BP_API_VERSION;
}

const char *bp_release(void) {
    return backplane::release();
}

void bp_set_log(bp_log_fn *log, void *context, uint32_t level) {
    guarded(nullptr, [&] {
        silence_once();
        set_verbose(log && level >= BP_LOG_DEBUG);
        set_log_sink([=](LogLevel own_level, std::string_view message) {
            if (log && public_level(own_level) <= level) {
                guarded(nullptr, [&] {
                    log(context, public_level(own_level), std::string(message).c_str());
                });
            }
        });
    });
}

bp_status bp_runtime_open(const bp_runtime_options *options, bp_runtime **runtime,
                          bp_error *error) {
    return guarded(error, [&] {
        bp_runtime *&result = cleared(runtime);
        silence_once();
        result = new bp_runtime(read_struct(options, "bp_runtime_options"));
    });
}

void bp_runtime_free(bp_runtime *runtime) {
    delete runtime;
}

const bp_device_info *bp_runtime_device(const bp_runtime *runtime, size_t index) {
    return runtime && index < runtime->devices.size() ? &runtime->devices[index] : nullptr;
}

const bp_plugin_info *bp_runtime_plugin(const bp_runtime *runtime, size_t index) {
    return runtime && index < runtime->plugins.size() ? &runtime->plugins[index] : nullptr;
}
