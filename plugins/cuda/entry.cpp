// The entry point, and the lifetime of what it hands out.
#include <mutex>

#include "registration.hpp"

namespace backplane::cuda {
namespace {

// A process may hold several registries, and `shutdown` does not say whose turn it is, so all
// registrations last until the final one. They are on the heap because a static destructor could
// run after the driver has shut itself down.
std::mutex mutex;
std::list<Registration> *registrations = nullptr;
size_t in_use = 0;

void shutdown() {
    const std::lock_guard lock(mutex);
    if (--in_use == 0) {
        delete registrations;
        registrations = nullptr;
    }
}

const bp_plugin *add_registration(const bp_host &host) {
    std::list<Registration> added;
    const bp_plugin *plugin = added.emplace_back(host, shutdown).plugin();

    const std::lock_guard lock(mutex);
    if (!registrations) {
        registrations = new std::list<Registration>;
    }
    registrations->splice(registrations->end(), added);
    ++in_use;
    return plugin;
}

void explain(const bp_host &host, const Diagnosis &diagnosis) {
    host.explain(&host, diagnosis.reason.c_str(), diagnosis.hint.c_str());
}

// Work that moves to the CPU in silence looks like a slow GPU.
void explain_aloud(const bp_host &host, const Diagnosis &diagnosis) {
    explain(host, diagnosis);
    host.log(&host, BP_LOG_WARNING, ("going without NVIDIA cards: " + diagnosis.text()).c_str());
}

} // namespace
} // namespace backplane::cuda

BP_PLUGIN_ENTRY(host) {
    using namespace backplane::cuda;
    if (!(host->wanted_kinds & (BP_KIND_GPU | BP_KIND_INTEGRATED))) {
        host->explain(host, "no GPU was asked for", nullptr);
        return nullptr;
    }
    try {
        return add_registration(*host);
    } catch (const NoDriver &error) {
        explain(*host, error.diagnosis());
    } catch (const Unavailable &error) {
        explain_aloud(*host, error.diagnosis());
    } catch (const DriverError &error) {
        explain_aloud(*host, diagnose(error.result()));
    } catch (const std::exception &error) {
        explain_aloud(*host, {error.what(), "--device none leaves the driver alone"});
    }
    return nullptr;
}
