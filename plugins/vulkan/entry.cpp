#include "backplane/registrations.hpp"
#include "registration.hpp"

BP_PLUGIN_ENTRY(host) {
    using namespace backplane;
    if (!(host->wanted_kinds & (BP_KIND_GPU | BP_KIND_INTEGRATED | BP_KIND_SOFTWARE))) {
        host->explain(host, "no GPU was asked for", nullptr);
        return nullptr;
    }
    try {
        return plugin::Registrations<vulkan::Registration>::add(*host);
    } catch (const vulkan::Unavailable &absence) {
        host->explain(host, absence.what(), absence.hint);
    } catch (const std::exception &error) {
        host->explain(host, error.what(), "--device none leaves the driver alone");
        host->log(host, BP_LOG_WARNING, error.what());
    }
    return nullptr;
}
