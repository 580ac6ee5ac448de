// Compiled for each variant, but without its instructions: this runs before they are checked.
#include "backplane/adapter.hpp"
#include "kernels/variant.hpp"
#include "registration.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
extern const SamplingKernels kSamplingKernels;
}

#ifdef BP_CPU_TILES
namespace backplane::cpu::BP_CPU_TILES {
extern const TileKernels kTileKernels;
}
#endif

BP_PLUGIN_ENTRY(host) {
    using namespace backplane;
    const bp_plugin *offered = nullptr;
    bp_error error{};
    const bp_status status = plugin::guarded(&error, [&] {
        static const cpu::Kernels kernels = [] {
            cpu::Kernels all = cpu::BP_CPU_VARIANT::kKernels;
#ifdef BP_CPU_TILES
            all.tiles = &cpu::BP_CPU_TILES::kTileKernels;
#endif
            return all;
        }();
        constexpr std::string_view kFeatures = BP_CPU_FEATURES;
        static const cpu::Registration registration(
            {.name = BP_CPU_NAME,
             .features = kFeatures,
             .rank = BP_CPU_RANK,
             .kernels = &kernels,
             .sampling = &cpu::BP_CPU_VARIANT::kSamplingKernels,
             .needs_tile_state = kFeatures.find("amx-tile") != std::string_view::npos});
        offered = registration.offer(*host);
    });
    if (status != BP_OK) {
        host->explain(host, error.message, nullptr);
    }
    return offered;
}
