#include "loading.hpp"

#include <fmt/core.h>

#include "log.hpp"

namespace backplane {

std::unique_ptr<Pipeline> place_and_load(const ModelGraph &model,
                                         const std::vector<Device> &devices,
                                         const EngineOptions &options) {
    for (uint32_t max_tokens = UINT32_MAX;;) {
        Placement placement = place(model, devices, options, max_tokens);
        for (size_t index = 0; index < devices.size(); ++index) {
            placement.claims.push_back(
                std::make_shared<MemoryClaim>(devices[index], placement.bytes[index]));
        }
        const std::optional<uint32_t> smaller = smaller_cache(placement, options);
        try {
            return std::make_unique<Pipeline>(std::move(placement), model.sources, devices,
                                              options.threads);
        } catch (const DeviceError &error) {
            if (error.status() != BP_OUT_OF_MEMORY || !smaller) {
                throw;
            }
            max_tokens = *smaller;
            log_warning(fmt::format("{}; trying again with a cache of {} tokens", error.what(),
                                    max_tokens));
        }
    }
}

} // namespace backplane
