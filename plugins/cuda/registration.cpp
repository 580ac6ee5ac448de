#include "registration.hpp"

#include "backplane/offloading.hpp"
#include "build.hpp"
#include "program.hpp"
#include "settings.hpp"

namespace backplane::cuda {
namespace {

std::string card_label(const Driver &driver, int ordinal) {
    std::string number = "card " + std::to_string(ordinal);
    try {
        const DeviceQuery query(driver, ordinal);
        return number + " (" + query.name() + ", compute capability " + query.compute_capability() +
               ")";
    } catch (const DriverError &) {
        return number; // a card that has fallen off its bus has no name either
    }
}

Diagnosis diagnose_card(const Driver &driver, int ordinal, CUresult result) {
    const Diagnosis diagnosis = result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION
                                    ? diagnose_new_ptx(driver.version, this_build().toolkit)
                                    : diagnose(result);
    return {card_label(driver, ordinal) + " cannot be used: " + diagnosis.reason, diagnosis.hint};
}

struct MemorySizes {
    size_t free = 0;
    size_t total = 0;
};

MemorySizes read_memory_sizes(const Card &card) {
    MemorySizes sizes;
    const Context::Scope scope(card.context());
    check(card.context().driver().cuMemGetInfo(&sizes.free, &sizes.total),
          "read the size of the card's memory");
    return sizes;
}

void query_memory(const bp_device &device, bp_memory_status &status) {
    // The driver does not tell what a context takes. Most of that grows with the multiprocessors.
    constexpr uint64_t kContextBytesEach = 4 << 20;
    const Card &card = *static_cast<const Card *>(device.context);
    status.available = read_memory_sizes(card).free;
    if (status.struct_size >= sizeof status) {
        status.overhead = kContextBytesEach * card.multiprocessors();
    }
}

} // namespace

Registration::Offer::Offer(const Driver &driver, int ordinal, const CardSettings &settings,
                           const std::string &runtime_choice)
    : query(driver, ordinal), card(driver, query.device(), settings), name(query.name()),
      driver_version(driver_version_text(driver)), pci_address(query.pci_address()),
      facts(query.facts()) {
    facts.insert(facts.end(), {{"ordinal", std::to_string(ordinal)},
                               {"driver_library", driver.path},
                               {"driver_choice", driver.choice},
                               {"toolkit", version_text(this_build().toolkit)},
                               {"runtime_choice", runtime_choice},
                               {"kernels", card.runs_portable_code() ? "portable" : "native"}});
    for (const auto &[key, value] : facts) {
        properties.push_back({key, value.c_str()});
    }

    // Only now, since the context and the kernels have taken their part.
    const MemorySizes memory = read_memory_sizes(card);

    device = {.struct_size = sizeof(bp_device),
              .kind = query.is_integrated() ? uint32_t{BP_KIND_INTEGRATED} : uint32_t{BP_KIND_GPU},
              .family = "cuda",
              .description = name.c_str(),
              .driver_version = driver_version.c_str(),
              .pci_address = pci_address.empty() ? nullptr : pci_address.c_str(),
              .rank = this_build().rank(),
              .memory_total = memory.total,
              .memory_free = memory.free,
              .properties = {properties.data(), static_cast<uint32_t>(properties.size()),
                             sizeof(bp_property)},
              .context = &card};
    std::ranges::copy(query.uuid(), device.uuid);
}

Registration::Registration(const bp_host &host, void (*shutdown)())
    : settings_(read_card_settings(host)), runtime_choice_(this_build().choice(host)),
      driver_(open_driver(host, this_build().toolkit)) {
    const std::vector<Diagnosis> problems = open_cards();
    if (devices_.empty()) {
        throw Unavailable(problems.empty() ? diagnose(CUDA_ERROR_NO_DEVICE) : combine(problems));
    }
    for (const Diagnosis &problem : problems) {
        host.log(&host, BP_LOG_WARNING, problem.text().c_str());
    }

    plugin_ = plugin::Adapter<Session, Weight, Cache, Program>::table();
    plugin_.name = "cuda";
    plugin_.version = BP_PLUGIN_VERSION;
    plugin_.device_count = static_cast<uint32_t>(devices_.size());
    plugin_.devices = devices_.data();
    plugin_.supports = supports;
    plugin_.estimate = estimate;
    plugin_.extension = plugin::find_offload_extension<Session, Weight, Program, query_memory>;
    plugin_.shutdown = shutdown;
}

std::vector<Diagnosis> Registration::open_cards() {
    int count = 0;
    check(driver_.cuDeviceGetCount(&count), "count the cards");
    std::vector<Diagnosis> problems;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
        try {
            devices_.push_back(
                &offers_.emplace_back(driver_, ordinal, settings_, runtime_choice_).device);
        } catch (const DriverError &error) {
            problems.push_back(diagnose_card(driver_, ordinal, error.result()));
        }
    }
    return problems;
}

} // namespace backplane::cuda
