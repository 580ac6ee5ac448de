#include "boundary.hpp"

#include <algorithm>
#include <cstdio>
#include <new>
#include <span>

#include <fmt/core.h>

namespace backplane::api {
namespace {

struct NewerCaller : std::runtime_error {
    explicit NewerCaller(std::string_view what)
        : std::runtime_error(fmt::format("{} is unknown to libbackplane {}; set it to zero, or "
                                         "install a newer library",
                                         what, bp_release())) {}
};

bp_status fail(bp_error *error, bp_status status, const char *message) {
    if (error) {
        std::snprintf(error->message, sizeof error->message, "%s", message);
    }
    return status;
}

} // namespace

bp_status report(bp_error *error, const std::function<void()> &work) noexcept {
    try {
        work();
        return BP_OK;
    } catch (const std::bad_alloc &) {
        return fail(error, BP_OUT_OF_MEMORY, "out of memory; try a smaller model or context");
    } catch (const NewerCaller &failure) {
        return fail(error, BP_UNSUPPORTED, failure.what());
    } catch (const std::exception &failure) {
        return fail(error, BP_FAILED, failure.what());
    } catch (...) {
        return fail(error, BP_FAILED, "a callback or a plugin threw an exception");
    }
}

void require(bool is_given, std::string_view name) {
    if (!is_given) {
        throw std::invalid_argument(fmt::format("{} is NULL", name));
    }
}

void check_flags(uint32_t flags, uint32_t known) {
    if ((flags & ~known) != 0) {
        throw NewerCaller(fmt::format("the flag {:#x}", flags & ~known));
    }
}

void check_enumerator(uint64_t value, uint64_t known_count, std::string_view name) {
    if (value >= known_count) {
        throw NewerCaller(fmt::format("the {} {}", name, value));
    }
}

void check_size(const void *given, size_t given_size, size_t own_size, std::string_view name) {
    constexpr size_t largest = 4096; // beyond which the size was surely never set
    if (given_size < own_size || given_size > largest) {
        throw std::invalid_argument(fmt::format(
            "the size of {0} is given as {1}; set it to sizeof({0})", name, given_size));
    }
    const auto beyond = std::span(static_cast<const char *>(given), given_size).subspan(own_size);
    if (std::ranges::any_of(beyond, std::identity())) {
        throw NewerCaller(fmt::format("a field at the end of {}", name));
    }
}

std::vector<std::string> read_strings(const char *const *list) {
    std::vector<std::string> strings;
    for (; list && *list; ++list) {
        strings.emplace_back(*list);
    }
    return strings;
}

} // namespace backplane::api
