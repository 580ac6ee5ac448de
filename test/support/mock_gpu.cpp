// cpu-baseline in disguise: two GPUs that can run a whole model. The setting mock-gpu.mebibytes
// gives the memory of each, and with mock-gpu.streams set they offer to stream weights. With
// mock-gpu.offloads they also have slots for experts without biases. Steps fail while the file that
// mock-gpu.fault_file names exists. Once that of mock-gpu.stall_file exists, a step writes a line
// to it and never ends. While that of mock-gpu.full_file exists, there is no memory for a new
// weight or for slots.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backplane/helpers.h"
#include "backplane/memory.h"
#include "backplane/offload.h"
#include "mock_system.hpp"

namespace {

bp_device devices[2];
const bp_device *const device_pointers[] = {&devices[0], &devices[1]};
bp_plugin table;
decltype(table.submit) cpu_submit;
decltype(table.extension) cpu_extension;
const char *fault_file;
const char *stall_file;
const char *full_file;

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

// The CPU's plugin reads a weight that stays in place from its mapping at each use, so slots are
// such a weight over memory of our own.
struct Stack {
    bp_session *session;
    bp_weight_info info;
    bp_weight_source source;
    bp_weight *experts = nullptr; // of slots
    std::vector<std::byte> slots;
};

std::map<bp_weight *, Stack> stacks;
std::map<bp_session *, std::vector<bp_slot_fill>> started_fills;
decltype(table.create_weight) cpu_create_weight;
decltype(table.estimate) cpu_estimate;
decltype(table.close_session) cpu_close_session;

bool is_full() {
    return full_file && std::filesystem::exists(full_file);
}

bp_status create_noted_weight(bp_session *session, const bp_weight_info *info,
                              const bp_weight_source *source, bp_weight **weight, bp_error *error) {
    if (is_full()) {
        return bp_fail(error, BP_OUT_OF_MEMORY, "the card is full");
    }
    const bp_status status = cpu_create_weight(session, info, source, weight, error);
    stacks[*weight] = {session, *info, *source};
    return status;
}

bp_status create_slots(bp_weight *experts, uint32_t count, bp_weight **slots, bp_error *error) {
    Stack stack = stacks.at(experts);
    if (stack.info.depth == 1) {
        return bp_fail(error, BP_UNSUPPORTED, "the mock has no slots for biases");
    }
    if (is_full()) {
        return bp_fail(error, BP_OUT_OF_MEMORY, "the card is full");
    }
    stack.experts = experts;
    stack.info.depth = count;
    stack.info.hints = BP_WEIGHT_KEEP_IN_PLACE;
    stack.slots.resize(bp_weight_bytes(&stack.info));
    stack.source.mapping = stack.slots.data();
    const bp_status status =
        cpu_create_weight(stack.session, &stack.info, &stack.source, slots, error);
    stacks[*slots] = std::move(stack);
    return status;
}

// A slot is spoilt from the start of its fill until the next call, as a real copy may spoil it.
bp_status fill_slots(bp_session *session, const bp_array *fills, bp_error *error) {
    const auto slot_of = [](const bp_slot_fill &fill) {
        Stack &stack = stacks.at(fill.slots);
        const size_t bytes = stack.slots.size() / stack.info.depth;
        return std::span(stack.slots).subspan(fill.slot * bytes, bytes);
    };
    for (const bp_slot_fill &fill : std::exchange(started_fills[session], {})) {
        const bp_weight_source &source = stacks.at(stacks.at(fill.slots).experts).source;
        const std::span<std::byte> slot = slot_of(fill);
        if (const bp_status status = source.read(source.context, fill.expert * slot.size(),
                                                 slot.size(), slot.data(), error)) {
            return status;
        }
    }
    for (uint32_t i = 0; i < fills->count; ++i) {
        const auto &fill = *static_cast<const bp_slot_fill *>(bp_element(fills, i));
        std::memset(slot_of(fill).data(), 0xff, slot_of(fill).size());
        started_fills[session].push_back(fill);
    }
    return BP_OK;
}

// Streamed weights take no memory.
bp_status estimate_streaming(const bp_device *device, const bp_graph *const *graphs, uint32_t count,
                             bp_memory_estimate *estimate, bp_error *error) {
    std::vector<bp_weight_info> weights;
    for (uint32_t i = 0; i < graphs[0]->weights.count; ++i) {
        bp_weight_info &info = weights.emplace_back(*bp_graph_weight(graphs[0], i));
        info.hints = (info.hints & BP_WEIGHT_STREAM) != 0 ? BP_WEIGHT_KEEP_IN_PLACE : 0;
    }
    std::vector<bp_graph> changed(count);
    std::vector<const bp_graph *> pointers(count);
    for (uint32_t i = 0; i < count; ++i) {
        changed[i] = *graphs[i];
        changed[i].weights.data = weights.data();
        pointers[i] = &changed[i];
    }
    return cpu_estimate(device, pointers.data(), count, estimate, error);
}

const void *offload_extension(const char *name) {
    static constexpr bp_offload offload{sizeof offload, nullptr, create_slots, fill_slots};
    return std::string_view(name) == BP_EXTENSION_OFFLOAD ? &offload : streaming_extension(name);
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
    if (host->setting(host, "mock-gpu.offloads")) {
        table.extension = offload_extension;
        cpu_create_weight = std::exchange(table.create_weight, create_noted_weight);
        cpu_estimate = std::exchange(table.estimate, estimate_streaming);
        cpu_close_session = std::exchange(table.close_session, [](bp_session *session) {
            started_fills.erase(session);
            cpu_close_session(session);
        });
    }
    fault_file = host->setting(host, "mock-gpu.fault_file");
    full_file = host->setting(host, "mock-gpu.full_file");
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
