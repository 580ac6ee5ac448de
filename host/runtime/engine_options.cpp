#include "engine_options.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "settings.hpp"

namespace backplane {

EngineOptions with_settings(EngineOptions options, const Settings &settings) {
    constexpr uint32_t max_threads = 4096;
    options.stream_from = settings.count("stream_from");
    options.expert_cache = settings.count("expert_cache");
    if (options.expert_cache > 99) {
        throw std::invalid_argument(fmt::format(
            "expert_cache is a percentage from 0 to 99, and not {}", options.expert_cache));
    }
    options.caches_experts_at_once = settings.boolean("expert_cache_at_once");
    if (options.gpu_memory == 0) {
        options.gpu_memory = uint64_t{settings.count("gpu_memory")} << 20;
    }
    options.speculation = !settings.boolean("speculation.enabled") ? Speculation::off
                          : settings.boolean("speculation.exact")  ? Speculation::exact
                                                                   : Speculation::anywhere;
    if (options.threads == 0) {
        options.threads = settings.count("threads");
    }
    if (options.threads > max_threads) {
        throw std::invalid_argument(
            fmt::format("{} threads are more than the limit of {}", options.threads, max_threads));
    }
    return options;
}

} // namespace backplane
