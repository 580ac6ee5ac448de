// The example plugin in disguise. Each copy takes the name of its file, and reads from settings
// under that name what it should claim to be and what it should get wrong:
//
//     NAME.name, NAME.kind, NAME.rank, NAME.family, NAME.uuid, NAME.pci, NAME.devices, NAME.fault
#include <dlfcn.h>

#include <cmath>
#include <filesystem>
#include <string>
#include <vector>

#include "backplane/helpers.h"

extern "C" bp_plugin_reg_fn example_reg;

namespace {

struct Mock {
    const bp_host *host = nullptr;
    const bp_plugin *example = nullptr;
    std::string name;
    std::string fault;
    std::vector<bp_device> devices;
    std::vector<const bp_device *> device_pointers;
    std::vector<uint32_t> output_widths; // of the last graph compiled

    struct {
        bp_plugin known;
        void (*from_a_later_version[4])();
    } table{};
} mock;

const char *setting(const char *key, const char *otherwise) {
    const char *value = mock.host->setting(mock.host, (mock.name + "." + key).c_str());
    return value ? value : otherwise;
}

bp_status compile(bp_session *session, const bp_graph *graph, bp_weight *const *weights,
                  bp_cache *const *caches, bp_program **program, bp_error *error) {
    if (mock.fault == "refuses-to-compile") {
        return bp_fail(error, BP_UNSUPPORTED, "this graph is too odd");
    }
    mock.output_widths.clear();
    for (uint32_t port = 0; port < graph->outputs.count; ++port) {
        const uint32_t value = *static_cast<const uint32_t *>(bp_element(&graph->outputs, port));
        mock.output_widths.push_back(bp_graph_value(graph, value)->width);
    }
    return mock.example->compile(session, graph, weights, caches, program, error);
}

bp_status submit(bp_program *program, const bp_step *step, bp_error *error) {
    if (mock.fault == "fails-steps") {
        return bp_fail(error, BP_FAILED, "the device fell off the bus");
    }
    const bp_status status = mock.example->submit(program, step, error);
    float *output = step->outputs[0];
    const size_t count = size_t{step->output_rows[0]} * mock.output_widths[0];
    if (mock.fault == "one-percent-off") {
        for (size_t i = 0; i < count; ++i) {
            output[i] *= 1.01F;
        }
    } else if (mock.fault == "one-element-off" && step->token_count == 33) {
        output[count - 1] += 1;
    } else if (mock.fault == "gives-nan") {
        output[0] = NAN;
    } else if (mock.fault == "writes-too-far") {
        output[count] = 0;
    }
    return status;
}

void make_devices() {
    mock.devices.assign(std::stoul(setting("devices", "1")),
                        {.struct_size = sizeof(bp_device),
                         .kind = static_cast<uint32_t>(std::stoul(setting("kind", "16"))),
                         .family = setting("family", mock.name.c_str()),
                         .description = mock.fault == "no-description" ? nullptr : "a mock",
                         .uuid = {static_cast<uint8_t>(std::stoul(setting("uuid", "0")))},
                         .pci_address = setting("pci", nullptr),
                         .rank = std::stoi(setting("rank", "100"))});
    for (const bp_device &device : mock.devices) {
        mock.device_pointers.push_back(&device);
    }
}

void spoil(bp_plugin &table) {
    if (mock.fault == "next-major") {
        ++table.abi_major;
    } else if (mock.fault == "long-table") {
        ++table.abi_minor;
        table.struct_size = sizeof mock.table;
    } else if (mock.fault == "short-table") {
        table.struct_size = offsetof(bp_plugin, wait);
    } else if (mock.fault == "cut-table") {
        table.struct_size = offsetof(bp_plugin, compile);
    } else if (mock.fault == "no-submit") {
        table.submit = nullptr;
    }
}

} // namespace

BP_PLUGIN_ENTRY(host) {
    Dl_info self;
    dladdr(&mock, &self);
    mock = {.host = host, .name = std::filesystem::path(self.dli_fname).stem().string()};
    mock.fault = setting("fault", "");

    host->explain(host, "the mock has no driver", "install one");
    if (mock.fault == "declines") {
        return nullptr;
    }
    bp_host any_kind = *host;
    any_kind.wanted_kinds = UINT32_MAX;
    mock.example = example_reg(&any_kind);
    make_devices();

    bp_plugin &table = mock.table.known = *mock.example;
    table.name = setting("name", mock.name.c_str());
    table.device_count = mock.devices.size();
    table.devices = mock.device_pointers.data();
    table.compile = compile;
    table.submit = submit;
    table.shutdown = [] { mock.host->log(mock.host, BP_LOG_DEBUG, "shut down"); };
    spoil(table);
    return &table;
}
