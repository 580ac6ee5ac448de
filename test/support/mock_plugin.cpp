// The example plugin in disguise. Each copy takes the name of its file, and reads from settings
// under that name what it should claim to be and what it should get wrong:
//
//     NAME.name, NAME.kind, NAME.rank, NAME.family, NAME.uuid, NAME.pci, NAME.devices, NAME.fault
//     NAME.hosts     names one device for each of its entries, which commas separate
//     NAME.journal   a file that gets a line at each call of the entry point, with the process's id
//     NAME.fault_file  a file that names the fault instead, once it exists
//     NAME.delay     milliseconds that such a call takes
//
// Constructors and destructors get no settings, so their faults go by the name itself.
#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <list>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "backplane/helpers.h"
#include "mock_system.hpp"

extern "C" bp_plugin_reg_fn example_reg;

namespace {

using namespace backplane::test;

struct Mock {
    const bp_host *host = nullptr;
    const bp_plugin *example = nullptr;
    std::string name;
    std::string fault;
    std::vector<bp_device> devices;
    std::vector<const bp_device *> device_pointers;
    std::vector<uint32_t> output_widths; // of the last graph compiled
    std::list<std::vector<char>> kept;
    int steps = 0; // of that graph

    struct {
        bp_plugin known;
        void (*from_a_later_version[4])();
    } table{};
} mock;

std::filesystem::path own_path() {
    return file_at(&mock);
}

void hang() {
    while (true) {
        std::this_thread::sleep_for(std::chrono::hours(1));
    }
}

void make_noise() {
    std::puts("noise through the C library");
    std::ignore = write(STDOUT_FILENO, "noise from a system call\n", 25);
}

struct Lifetime {
    Lifetime() {
        if (name == "constructor-crashes") {
            crash();
        } else if (name == "constructor-throws") {
            throw std::runtime_error("too early");
        } else if (name == "constructor-hangs") {
            hang();
        } else if (name == "leaves-marker") {
            std::ofstream(own_path().replace_extension("marker")) << "it ran";
        } else if (name == "noisy") {
            make_noise();
        }
    }

    ~Lifetime() {
        if (name == "destructor-crashes") {
            crash();
        } else if (name == "noisy") {
            make_noise();
        }
    }

    std::string name = own_path().stem().string();
} const lifetime;

const char *setting(const char *key, const char *otherwise) {
    const char *value = mock.host->setting(mock.host, (mock.name + "." + key).c_str());
    return value ? value : otherwise;
}

// Returns how many lines the journal then has.
ptrdiff_t write_journal(int process) {
    const std::filesystem::path path = setting("journal", "");
    std::ofstream(path, std::ios::app) << process << '\n';
    std::ifstream journal(path);
    return std::count(std::istreambuf_iterator<char>(journal), {}, '\n');
}

void misbehave_in_entry() {
    const ptrdiff_t call = write_journal(getpid());
    std::this_thread::sleep_for(std::chrono::milliseconds(std::stoul(setting("delay", "0"))));
    if (mock.fault == "aborts") {
        std::fputs("the firmware is too old\n", stderr);
        std::abort();
    } else if (mock.fault == "bad-address") { // unlike `crash`, this leaves handlers in place
        std::raise(SIGSEGV);
    } else if (mock.fault == "throws") {
        throw std::runtime_error("no such register");
    } else if (mock.fault == "exits") {
        std::exit(0);
    } else if (mock.fault == "hangs" || (mock.fault == "hangs-later" && call > 1)) {
        hang();
    } else if (mock.fault == "declines-later" && call > 1) {
        mock.fault = "declines";
    } else if (mock.fault == "warns") {
        mock.host->log(mock.host, BP_LOG_WARNING, "a second card is too old");
    } else if (mock.fault == "forks-and-hangs") {
        write_journal(start_idle_process());
        hang();
    } else if (mock.fault == "illegal-instruction") {
        std::signal(SIGILL, SIG_DFL);
#ifdef __x86_64__
        __builtin_trap();
#endif
        std::raise(SIGILL);
    } else if (mock.fault == "noisy") {
        make_noise();
    }
}

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node) {
    bp_node seen = *node;
    seen.flags = mock.fault == "ignores-flags" ? 0 : seen.flags;
    if (mock.fault == "declines-all") {
        return false;
    }
    return (mock.fault == "claims-sampling" && node->op == BP_OP_SAMPLE) ||
           mock.example->supports(device, graph, &seen);
}

bp_status create_weight(bp_session *session, const bp_weight_info *info,
                        const bp_weight_source *source, bp_weight **weight, bp_error *error) {
    const bp_status status = mock.example->create_weight(session, info, source, weight, error);
    return status != BP_OK && mock.fault == "hides-errors" ? bp_fail(error, status, "") : status;
}

bp_status compile(bp_session *session, const bp_graph *graph, bp_weight *const *weights,
                  bp_cache *const *caches, bp_program **program, bp_error *error) {
    if (mock.fault == "refuses-to-compile") {
        return bp_fail(error, BP_UNSUPPORTED, "this graph is too odd");
    }
    if (mock.fault == "ignores-strides" && graph->values.stride != sizeof(bp_value)) {
        crash();
    }
    mock.steps = 0;
    mock.output_widths.clear();
    for (uint32_t port = 0; port < graph->outputs.count; ++port) {
        const uint32_t value = *static_cast<const uint32_t *>(bp_element(&graph->outputs, port));
        mock.output_widths.push_back(bp_graph_value(graph, value)->width);
    }
    return mock.example->compile(session, graph, weights, caches, program, error);
}

bp_status submit(bp_program *program, const bp_step *step, bp_error *error) {
    if (mock.fault == "fails-steps" && ++mock.steps > 2) { // the known answer takes two
        return bp_fail(error, BP_FAILED, "the device fell off the bus");
    }
    if (mock.fault == "crashes-in-steps") {
        crash();
    } else if (mock.fault == "aborts-in-steps") {
        std::abort();
    } else if (mock.fault == "hangs-in-steps") {
        hang();
    } else if (mock.fault == "noisy") {
        make_noise();
    }
    if (mock.fault == "leaks-in-steps") {
        mock.kept.emplace_back(100);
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

void shutdown() {
    mock.host->log(mock.host, BP_LOG_DEBUG, "shut down");
    if (mock.fault == "crashes-in-shutdown") {
        crash();
    }
}

void make_devices() {
    const std::string hosts = setting("hosts", "");
    const size_t count =
        hosts.empty() ? std::stoul(setting("devices", "1")) : std::ranges::count(hosts, ',') + 1;
    mock.devices.assign(count, {.struct_size = sizeof(bp_device),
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
        table.abi_minor = 0;
    } else if (mock.fault == "long-table" || mock.fault == "overstates-table") {
        table.abi_minor += mock.fault == "long-table" ? 1 : 0;
        table.struct_size = sizeof mock.table;
    } else if (mock.fault == "short-table") {
        table.struct_size = offsetof(bp_plugin, wait);
    } else if (mock.fault == "cut-table") {
        table.struct_size = offsetof(bp_plugin, compile);
    } else if (mock.fault == "estimates-nothing") {
        table.estimate = [](const bp_device *, const bp_graph *const *, uint32_t,
                            bp_memory_estimate *, bp_error *) { return bp_status{BP_OK}; };
    } else if (mock.fault == "no-submit") {
        table.submit = nullptr;
    } else if (mock.fault == "garbage-table") {
        std::memset(&table, 0xa5, sizeof table);
    } else if (mock.fault == "garbage-pointer") {
        std::memset(&table.compile, 0xa5, sizeof table.compile);
    }
}

} // namespace

BP_PLUGIN_ENTRY(host) {
    mock = {.host = host, .name = lifetime.name};
    mock.fault = setting("fault", "");
    std::ifstream(setting("fault_file", "")) >> mock.fault;
    misbehave_in_entry();
    if (mock.fault == "silent-null") {
        return nullptr;
    }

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
    table.supports = supports;
    table.create_weight = create_weight;
    table.compile = compile;
    table.submit = submit;
    table.shutdown = shutdown;
    spoil(table);
    return &table;
}
