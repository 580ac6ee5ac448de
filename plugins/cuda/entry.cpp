#include <list>

#include "program.hpp"

namespace backplane::cuda {
namespace {

struct Offer {
    Offer(const Driver &driver, CUdevice handle, const CardSettings &settings) : card(driver, handle, settings) {
        check(driver.cuDeviceGetName(name, sizeof name, handle), "query the card");
        const Context::Scope scope(card.context());
        size_t free = 0, total = 0;
        check(driver.cuMemGetInfo(&free, &total), "query the card");
        device = {.struct_size = sizeof(bp_device), .kind = BP_KIND_GPU, .family = "cuda", .description = name,
                  .rank = 200, .memory_total = total, .memory_free = free, .context = &card};
    }
    Card card;
    char name[256] = {};
    bp_device device{};
};

struct Registration {
    Driver driver;
    std::list<Offer> offers;
    std::vector<const bp_device *> devices;
    bp_plugin table;
};

Registration *registration = nullptr;

} // namespace
} // namespace backplane::cuda

BP_PLUGIN_ENTRY(host) {
    using namespace backplane;
    using namespace backplane::cuda;
    if (!(host->wanted_kinds & BP_KIND_GPU)) {
        return nullptr;
    }
    try {
        auto made = std::make_unique<Registration>(Registration{open_driver(*host)});
        const char *portable = host->setting(host, "cuda.portable");
        const char *shared = host->setting(host, "cuda.shared_memory");
        int count = 0;
        check(made->driver.cuDeviceGetCount(&count), "count the cards");
        for (int i = 0; i < count; ++i) {
            made->devices.push_back(&made->offers.emplace_back(made->driver, i, CardSettings{portable && std::string(portable) == "true", shared ? static_cast<uint32_t>(atoi(shared)) : 0}).device);
        }
        made->table = plugin::Adapter<Session, Weight, Cache, Program>::table();
        made->table.name = "cuda";
        made->table.device_count = count;
        made->table.devices = made->devices.data();
        made->table.supports = supports;
        made->table.estimate = estimate;
        made->table.shutdown = [] { delete std::exchange(registration, nullptr); };
        registration = made.release();
        return &registration->table;
    } catch (const std::exception &error) {
        host->explain(host, error.what(), nullptr);
        return nullptr;
    }
}
