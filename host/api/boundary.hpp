// What every function of the C API does with its arguments and its errors.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string_view>

#include "backplane/backplane.h"

namespace backplane::api {

// Runs `work`, and turns what it throws into a status.
bp_status report(bp_error *error, const std::function<void()> &work) noexcept;

bp_status guarded(bp_error *error, const auto &work) noexcept {
    return report(error, std::cref(work)); // which cannot allocate, and so cannot throw
}

void require(bool is_given, std::string_view name);

template <class T>
T &required(T *pointer, std::string_view name) {
    require(pointer != nullptr, name);
    return *pointer;
}

// Sets a result to NULL, which it stays if the call fails.
template <class T>
T *&cleared(T **result) {
    return required(result, "the place for the result") = nullptr;
}

void check_flags(uint32_t flags, uint32_t known);

// Throws if the caller's struct is smaller than ours, or holds anything but zeros beyond it.
void check_size(const void *given, size_t given_size, size_t own_size, std::string_view name);

// The caller's struct, or the defaults for NULL.
template <class T>
T read_struct(const T *given, std::string_view name) {
    if (!given) {
        return {};
    }
    check_size(given, given->struct_size, sizeof(T), name);
    return *given;
}

inline const char *or_empty(const char *text) {
    return text ? text : "";
}

} // namespace backplane::api
