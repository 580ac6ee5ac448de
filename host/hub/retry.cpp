#include "retry.hpp"

#include <algorithm>
#include <cstdio>
#include <thread>

#include <fmt/core.h>

#include "log.hpp"

namespace backplane::hub {
namespace {

constexpr int max_retries = 5;
constexpr long max_backoff_seconds = 8;
constexpr long max_wait_seconds = 600; // The hub counts requests in windows of 300 seconds.

// The hub's header reads `RateLimit: "api";r=0;t=55`: no requests remain for the next 55 seconds.
std::optional<long> seconds_to_reset(const Response &response) {
    long remaining = 0;
    long seconds = 0;
    if (response.status == 429 &&
        std::sscanf(response.header("ratelimit").c_str(), "%*[^;]; r = %9ld ; t = %9ld", &remaining,
                    &seconds) == 2 &&
        remaining == 0 && seconds >= 0) {
        return seconds + 1; // The header's figure is rounded down.
    }
    return std::nullopt;
}

} // namespace

bool is_transient(const Response &response) {
    if (response.cause == Response::Cause::status) {
        return response.status == 408 || response.status == 429 || response.status >= 500;
    }
    return response.cause == Response::Cause::no_server ||
           response.cause == Response::Cause::broken;
}

bool Backoff::wait(Response &response, const std::string &thing) {
    if (!is_transient(response) || retries_ == max_retries) {
        return false;
    }
    const long seconds = seconds_to_reset(response).value_or(
        response.retry_after.value_or(std::min(1L << retries_, max_backoff_seconds)));
    if (seconds > max_wait_seconds) {
        response.failure += fmt::format(", and the server asks for a wait of {} s", seconds);
        return false;
    }
    ++retries_;
    log_info(fmt::format("{}: {}; retry {} of {} in {} s", thing, response.failure, retries_,
                         max_retries, seconds));
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    return true;
}

} // namespace backplane::hub
