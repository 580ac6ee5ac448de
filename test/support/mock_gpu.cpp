// cpu-baseline in disguise: two GPUs that can run a whole model. The setting mock-gpu.mebibytes
// gives the memory of each, and with mock-gpu.streams set they offer to stream weights. Steps fail
// while the file that mock-gpu.fault_file names exists. Once that of mock-gpu.stall_file exists, a
// step writes a line to it and never ends.
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "backplane/helpers.h"
#include "backplane/memory.h"
#include "backplane/streaming.h"
#include "mock_system.hpp"

namespace {

bp_device devices[2];
const bp_device *const device_pointers[] = {&devices[0], &devices[1]};
bp_plugin table;
decltype(table.submit) cpu_submit;
decltype(table.extension) cpu_extension;
const char *fault_file;
const char *stall_file;

bp_status submit_or_fail(bp_program *program, const bp_step *step, bp_error *error) {
    if (stall_file && std::filesystem::exists(stall_file)) {
        std::ofstream(stall_file) << "stalled\n";
        std::this_thread::sleep_for(std::chrono::hours(1));
    }
    return fault_file && std::filesystem::exists(fault_file)
               ? bp_fail(error, BP_FAILED, "the card fell out")
               : cpu_submit(program, step, error);
}

// The CPU's free memory is not that of these devices.
const void *own_extension(const char *name) {
    return std::string_view(name) == BP_EXTENSION_MEMORY ? nullptr : cpu_extension(name);
}

const void *streaming_extension(const char *name) {
    static constexpr bp_streaming streaming{sizeof streaming,
                                            [](const bp_device *) { return true; }};
    return std::string_view(name) == BP_EXTENSION_STREAMING ? &streaming : nullptr;
}

} // namespace

BP_PLUGIN_ENTRY(host) {
    void *entry = backplane::test::symbol_of(CPU_BASELINE_PATH, BP_PLUGIN_ENTRY_SYMBOL);
    if (!entry) {
        host->explain(host, "cannot load " CPU_BASELINE_PATH, "build cpu-baseline");
        return nullptr;
    }
    table = *reinterpret_cast<bp_plugin_reg_fn *>(entry)(host);

    const char *mebibytes = host->setting(host, "mock-gpu.mebibytes");
    for (bp_device &device : devices) {
        device = *table.devices[0];
        device.kind = BP_KIND_GPU;
        device.family = "mock";
        device.description = "a mock";
        device.memory_total = device.memory_free = std::stoull(mebibytes ? mebibytes : "1024")
                                                   << 20;
    }
    cpu_extension = table.extension;
    table.extension = host->setting(host, "mock-gpu.streams") ? streaming_extension : own_extension;
    fault_file = host->setting(host, "mock-gpu.fault_file");
    stall_file = host->setting(host, "mock-gpu.stall_file");
    if (fault_file || stall_file) {
        cpu_submit = table.submit;
        table.submit = submit_or_fail;
    }
    table.name = "mock-gpu";
    table.device_count = std::size(devices);
    table.devices = device_pointers;
    return &table;
}
