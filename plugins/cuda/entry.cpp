#include "backplane/adapter.hpp"

#include "build.hpp"
#include "registration.hpp"

namespace backplane::cuda {
namespace {

void explain(const bp_host &host, const Diagnosis &diagnosis) {
    host.explain(&host, diagnosis.reason.c_str(), diagnosis.hint.c_str());
}

// Work that moves to the CPU, or to a slower route, in silence looks like a slow GPU.
void explain_aloud(const bp_host &host, const Diagnosis &diagnosis) {
    explain(host, diagnosis);
    host.log(&host, BP_LOG_WARNING, ("going without CUDA: " + diagnosis.text()).c_str());
}

} // namespace

Build this_build() {
    return {.toolkit = BP_CUDA_TOOLKIT, .is_local = BP_CUDA_IS_LOCAL};
}

} // namespace backplane::cuda

BP_PLUGIN_ENTRY(host) {
    using namespace backplane::cuda;
    if (!(host->wanted_kinds & (BP_KIND_GPU | BP_KIND_INTEGRATED))) {
        host->explain(host, "no GPU was asked for", nullptr);
        return nullptr;
    }
    try {
        return backplane::plugin::Registrations<Registration>::add(*host);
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
