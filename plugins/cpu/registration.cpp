#include "registration.hpp"

#include "backplane/offloading.hpp"
#include "machine.hpp"
#include "program.hpp"
#include "system.hpp"

namespace backplane::cpu {
namespace {

template <class Predicate>
std::string list_features(Predicate wanted) {
    // In a virtual machine each question to the processor is a trip to the hypervisor.
    static const std::vector<Feature> features = processor_features();
    std::string list;
    for (const Feature &feature : features) {
        if (wanted(feature)) {
            list.append(list.empty() ? "" : ", ").append(feature.name);
        }
    }
    return list;
}

void query_memory(const bp_device & /*device*/, bp_memory_status &status) {
    status.available = describe_machine({}).memory_free;
}

bool lend(const bp_weight *weight, bp_loan *loan) {
    const Memory &strips = reinterpret_cast<const Weight *>(weight)->strips();
    loan->layout = plugin::kStripLayout;
    loan->data = strips.data();
    loan->size = strips.size();
    return strips.size() != 0;
}

const void *find_extension(const char *name) {
    static constexpr bp_lending kLending{sizeof(bp_lending), lend};
    return name == std::string_view(BP_EXTENSION_LENDING)
               ? &kLending
               : plugin::find_profile_or_memory_extension<Program, query_memory>(name);
}

} // namespace

Registration::Registration(const Variant &variant) {
    const std::string needs = " " + std::string(variant.features) + " ";
    const auto needed = [&](const Feature &feature) {
        return needs.find(" " + std::string(feature.name) + " ") != std::string::npos;
    };
    const std::string absent =
        list_features([&](const Feature &feature) { return needed(feature) && !feature.present; });
    const std::string disabled =
        list_features([&](const Feature &feature) { return needed(feature) && !feature.enabled; });

    if (!absent.empty()) {
        refusal_ = "the processor lacks " + absent;
        hint_ = "another CPU plugin serves it; a virtual machine may be hiding the feature";
    } else if (!disabled.empty()) {
        refusal_ = "the operating system has not enabled the registers for " + disabled;
        hint_ = "another CPU plugin serves it; enable XSAVE in the kernel or the virtual machine";
    } else if (const std::error_code refused =
                   variant.needs_tile_state ? request_tile_state() : std::error_code()) {
        refusal_ = "the kernel refused the tile state of AMX: " + refused.message();
        hint_ = "another CPU plugin serves it; AMX needs Linux 5.16, a sandbox that allows "
                "arch_prctl, and no small signal stack in the process";
    } else {
        describe_device(variant);
        plugin_ = plugin::Adapter<Session, Weight, Cache, Program>::table();
        plugin_.name = variant.name;
        plugin_.version = BP_PLUGIN_VERSION;
        plugin_.device_count = 1;
        plugin_.devices = devices_;
        plugin_.supports = supports;
        plugin_.estimate = estimate;
        plugin_.extension = find_extension;
    }
}

const bp_plugin *Registration::offer(const bp_host &host) const {
    if (!refusal_.empty()) {
        host.explain(&host, refusal_.c_str(), hint_);
        return nullptr;
    }
    return &plugin_;
}

void Registration::describe_device(const Variant &variant) {
    const Machine machine = describe_machine(allowed_cpus());
    description_ = processor_name();
    context_ = {variant.kernels, variant.sampling, machine.default_threads()};
    facts_ = {
        {"features", list_features([](const Feature &f) { return f.present && f.enabled; })},
        {"caches", machine.caches.empty() ? "unknown" : machine.caches},
        {"allowed_cpus", std::to_string(machine.allowed_cpus)},
        {"allowed_cores", std::to_string(machine.allowed_cores)},
        {"cpu_quota", machine.cpu_quota ? std::to_string(*machine.cpu_quota) : "none"},
        {"memory_limit", machine.memory_limit ? std::to_string(*machine.memory_limit) : "none"},
        {"default_threads", std::to_string(machine.default_threads())},
        {"invariant_tokens", std::to_string(kInvariantTokens)},
    };
    for (const auto &[key, value] : facts_) {
        properties_.push_back({key, value.c_str()});
    }
    device_ = {.struct_size = sizeof(bp_device),
               .kind = BP_KIND_CPU,
               .family = "cpu",
               .description = description_.c_str(),
               .rank = variant.rank,
               .memory_total = machine.memory_total,
               .memory_free = machine.memory_free,
               .properties = {properties_.data(), static_cast<uint32_t>(properties_.size()),
                              sizeof(bp_property)},
               .context = &context_,
               .invariant_tokens = kInvariantTokens};
}

} // namespace backplane::cpu
