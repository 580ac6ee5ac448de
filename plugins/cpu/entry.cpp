// Compiled for each variant, but without its instructions: this runs before they are checked.
#include "backplane/adapter.hpp"
#include "kernels/variant.hpp"
#include "registration.hpp"

BP_PLUGIN_ENTRY(host) {
    using namespace backplane;
    const bp_plugin *offered = nullptr;
    bp_error error{};
    const bp_status status = plugin::guarded(&error, [&] {
        static const cpu::Registration registration(
            {BP_CPU_NAME, BP_CPU_FEATURES, BP_CPU_RANK, &cpu::BP_CPU_VARIANT::kKernels});
        offered = registration.offer(*host);
    });
    if (status != BP_OK) {
        host->explain(host, error.message, nullptr);
    }
    return offered;
}
