#include "engine_options.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "settings.hpp"

namespace backplane {

EngineOptions with_settings(EngineOptions options, const Settings &settings) {
    constexpr uint32_t max_threads = 4096;
    options.stream_from = settings.count("stream_from");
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
