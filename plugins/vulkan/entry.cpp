#include "backplane/adapter.hpp"
#include "registration.hpp"

namespace {

// Work that moves to the CPU in silence looks like a slow GPU.
void explain_aloud(const bp_host &host, const std::string &reason, const char *hint) {
    host.explain(&host, reason.c_str(), hint);
    host.log(&host, BP_LOG_WARNING, ("going without Vulkan: " + reason + "; " + hint).c_str());
}

} // namespace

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
    } catch (const std::invalid_argument &error) {
        explain_aloud(*host, error.what(), "correct the setting, or leave it out");
    } catch (const std::exception &error) {
        explain_aloud(*host, error.what(),
                      "update the GPU's driver; VK_LOADER_DEBUG=error,warn shows which one fails");
    }
    return nullptr;
}
