#include "conformance.hpp"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstring>
#include <future>
#include <optional>
#include <string_view>

#include <fmt/core.h>

#include "known_answer.hpp"
#include "trial.hpp"

namespace backplane::check {
namespace {

KnownMatmul any_matmul(const Device &device) {
    std::vector<KnownMatmul> matmuls = KnownMatmul::supported_by(device);
    if (matmuls.empty()) {
        throw Unsupported("it declines the matmuls that this case is made of");
    }
    return std::move(matmuls.front());
}

uint32_t few_tokens(const KnownMatmul &matmul) {
    return std::min(3U, matmul.max_tokens());
}

// Holds a program, and all that it needs.
struct Running {
    Running(const Device &device, uint32_t threads)
        : matmul(any_matmul(device)), session(device, threads), weight(matmul.load(session)),
          program(matmul.compile(session, weight)) {}

    void check() { matmul.ask(program, few_tokens(matmul)); }

    KnownMatmul matmul;
    Session session;
    Weight weight;
    Program program;
};

// ---- Tables ------------------------------------------------------------------------------------

void check_size(std::string_view type, uint32_t theirs, size_t ours, uint16_t minor) {
    require(theirs % alignof(void *) == 0, "{}.struct_size is {}, which is the size of no version",
            type, theirs);
    require(theirs <= ours || minor > BP_ABI_MINOR,
            "{}.struct_size is {}, and in ABI {}.{} it is at most {}", type, theirs, BP_ABI_MAJOR,
            minor, ours);
}

void table_sizes(const Device &device, uint32_t) {
    const bp_plugin &plugin = *device.plugin;
    check_size("bp_plugin", plugin.struct_size, sizeof plugin, plugin.abi_minor);
    check_size("bp_device", device.info.struct_size, sizeof device.info, plugin.abi_minor);
}

bool is_pci_address(std::string address) {
    std::ranges::replace_if(address, [](unsigned char c) { return std::isxdigit(c); }, '0');
    return address == "0000:00:00.0" || address == "00000:00:00.0";
}

void description(const Device &device, uint32_t) {
    const bp_device &info = device.info;
    const std::string_view family = info.family;
    require(std::has_single_bit(info.kind), "its kind, {}, is not one BP_KIND_*", info.kind);
    require(!family.empty() && family.find_first_of(", ") == std::string_view::npos,
            "its family, '{}', makes no id that --device could take", family);
    require(!info.pci_address || is_pci_address(info.pci_address),
            "its PCI address does not have the form 0000:3b:00.0");
    require(info.memory_free <= info.memory_total, "it has {} bytes free of {}", info.memory_free,
            info.memory_total);
}

// ---- What a later host may hand over -----------------------------------------------------------

void unknown_extension(const Device &device, uint32_t) {
    require(!device.plugin->extension || !device.plugin->extension("backplane.no-such-thing/1"),
            "it offers an extension that does not exist");
}

template <typename Struct>
struct Longer {
    explicit Longer(const Struct &value) : known(value) { std::ranges::fill(added, UINT64_MAX); }

    Struct known;
    uint64_t added[3];
};

template <typename Element>
std::vector<Longer<Element>> lengthen(const std::vector<Element> &elements, bp_array &array) {
    std::vector<Longer<Element>> longer(elements.begin(), elements.end());
    array = {longer.data(), array.count, sizeof(Longer<Element>)};
    return longer;
}

void longer_structs(const Device &device, uint32_t threads) {
    const KnownMatmul matmul = any_matmul(device);
    Longer graph(matmul.graph().view());
    graph.known.struct_size = sizeof graph;
    const auto nodes = lengthen(matmul.graph().nodes, graph.known.nodes);
    const auto values = lengthen(matmul.graph().values, graph.known.values);
    const auto infos = lengthen(matmul.graph().weights, graph.known.weights);
    require(device.supports(graph.known, nodes[0].known), "it declines a node for its size");

    const KnownMatmul::Question question(matmul, few_tokens(matmul));
    Longer step(question.step);
    step.known.struct_size = sizeof step;

    const Session session(device, threads);
    const Weight weight = matmul.load(session);
    bp_weight *const weights[] = {weight.handle()};
    Program program(session, graph.known, weights, {});
    program.submit(step.known);
    program.wait();
    matmul.judge(question);
}

// ---- Lifetimes ---------------------------------------------------------------------------------

void two_sessions(const Device &device, uint32_t threads) {
    std::optional<Running> first(std::in_place, device, threads);
    Running second(device, threads);
    first->check();
    second.check();
    first.reset();
    second.check();
}

void unused_objects(const Device &device, uint32_t threads) {
    const KnownMatmul matmul = any_matmul(device);
    {
        const Session empty(device, threads);
    }
    const Session session(device, threads);
    matmul.load(session);
    const Weight weight = matmul.load(session);
    matmul.compile(session, weight);
    Program program = matmul.compile(session, weight);
    matmul.ask(program, few_tokens(matmul));
}

void steps_in_flight(const Device &device, uint32_t threads) {
    Running running(device, threads);
    const KnownMatmul::Question first(running.matmul, running.matmul.max_tokens());
    const KnownMatmul::Question second(running.matmul, 1);
    {
        Program abandoned = running.matmul.compile(running.session, running.weight);
        abandoned.submit(first.step);
        abandoned.submit(second.step);
    }
    running.check();
}

void changing_threads(const Device &device, uint32_t threads) {
    std::optional<Running> running;
    std::async(std::launch::async, [&] { running.emplace(device, threads); }).get();
    running->check();
    std::async(std::launch::async, [&] { running->check(); }).get();
    std::async(std::launch::async, [&] { running.reset(); }).get();
}

// ---- Errors ------------------------------------------------------------------------------------

// A plugin may read as late as it likes, so any of these calls may be the one that fails.
void unreadable_weight(const Device &device, uint32_t threads) {
    const KnownMatmul matmul = any_matmul(device);
    const auto read = [](uint64_t, std::span<std::byte>) {
        throw std::runtime_error("the disk is gone");
    };
    try {
        const KnownMatmul::Question question(matmul, few_tokens(matmul));
        const Session session(device, threads);
        const Weight weight(session, matmul.graph().weights[0], {"a lost weight", read});
        Program program = matmul.compile(session, weight);
        program.submit(question.step);
        program.wait();
    } catch (const DeviceError &error) {
        require(std::strstr(error.what(), "the disk is gone") != nullptr,
                "it does not pass on why a weight could not be read: {}", error.what());
        Running(device, threads).check();
        return;
    }
    throw Mismatch("it reports no error for a weight that cannot be read");
}

} // namespace

std::vector<DeviceCase> contract_cases() {
    constexpr std::pair<const char *, void (*)(const Device &, uint32_t)> table[] = {
        {"abi table sizes", table_sizes},
        {"abi description of the device", description},
        {"abi unknown extension", unknown_extension},
        {"abi longer structs of a later host", longer_structs},
        {"lifetime two sessions at once", two_sessions},
        {"lifetime objects that are never used", unused_objects},
        {"lifetime a program is destroyed before its wait", steps_in_flight},
        {"lifetime a session moves between threads", changing_threads},
        {"error a weight cannot be read", unreadable_weight},
    };
    std::vector<DeviceCase> cases;
    for (const auto &entry : table) {
        cases.push_back(rule_case(entry.first, entry.second));
    }
    return cases;
}

} // namespace backplane::check
