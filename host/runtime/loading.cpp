#include "loading.hpp"

#include <fmt/core.h>

#include "log.hpp"

namespace backplane {
namespace {

std::unique_ptr<Pipeline> claim_and_load(Placement placement, const ModelGraph &model,
                                         const std::vector<Device> &devices, uint32_t threads) {
    for (size_t index = 0; index < devices.size(); ++index) {
        placement.claims.push_back(
            std::make_shared<MemoryClaim>(devices[index], placement.bytes[index]));
    }
    return std::make_unique<Pipeline>(std::move(placement), model.sources, devices, threads);
}

// A plugin may refuse a part as late as `compile`. One more load shows whether its cache is why.
bool is_refused_with_least_cache(const ModelGraph &model, const std::vector<Device> &devices,
                                 const EngineOptions &options) {
    Placement placement = place(model, devices, options, least_context);
    placement.cpu_takes_refused_parts = false;
    try {
        claim_and_load(std::move(placement), model, devices, options.threads);
        return false;
    } catch (const DeviceError &error) {
        return error.status() == BP_UNSUPPORTED;
    }
}

} // namespace

std::unique_ptr<Pipeline> place_and_load(const ModelGraph &model,
                                         const std::vector<Device> &devices,
                                         const EngineOptions &options) {
    std::optional<bool> is_always_refused; // known after the first refusal
    for (uint32_t max_tokens = UINT32_MAX;;) {
        Placement placement = place(model, devices, options, max_tokens);
        const std::optional<uint32_t> smaller = smaller_cache(placement, options);
        const bool retries_refusals = smaller && !is_always_refused.value_or(false);
        placement.cpu_takes_refused_parts = !retries_refusals;
        try {
            return claim_and_load(std::move(placement), model, devices, options.threads);
        } catch (const DeviceError &error) {
            if (error.status() == BP_UNSUPPORTED && retries_refusals) {
                if (!is_always_refused) {
                    is_always_refused = is_refused_with_least_cache(model, devices, options);
                }
                if (*is_always_refused) {
                    continue;
                }
            } else if (error.status() != BP_OUT_OF_MEMORY || !smaller) {
                throw;
            }
            max_tokens = *smaller;
            log_warning(fmt::format("{}; trying again with a cache of {} tokens", error.what(),
                                    max_tokens));
        }
    }
}

} // namespace backplane
