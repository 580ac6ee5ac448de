// What every function of the C API does with its arguments and its errors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "backplane/backplane.h"
#include "backplane/helpers.h"

namespace backplane::api {

// Runs `work`, and turns what it throws into a status.
bp_status report(bp_error *error, const std::function<void()> &work) noexcept;

bp_status guarded(bp_error *error, const auto &work) noexcept {
    return report(error, std::cref(work)); // A reference needs no allocation, so it cannot throw.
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
void check_enumerator(uint64_t value, uint64_t known_count, std::string_view name);

// Throws if the caller's struct is smaller than ours, or holds anything but zeros beyond it.
void check_size(const void *given, size_t given_size, size_t own_size, std::string_view name);

// Returns the caller's struct, or the defaults for NULL. A struct that has grown may be as small as
// `first_size`, which it had in its first release; the fields that it then lacks are zero.
template <class T>
T read_struct(const T *given, std::string_view name, size_t first_size = sizeof(T)) {
    T own{};
    if (given) {
        const size_t size = std::clamp<size_t>(given->struct_size, first_size, sizeof(T));
        check_size(given, given->struct_size, size, name);
        std::memcpy(&own, given, size);
    }
    return own;
}

// Returns the elements of the caller's array, which may be longer than ours if the rest is zero.
template <class T>
std::vector<T> read_array(const bp_array &array, std::string_view name) {
    require(array.data || array.count == 0, "the array of " + std::string(name));
    std::vector<T> elements;
    for (uint32_t index = 0; index < array.count; ++index) {
        const auto *element = static_cast<const T *>(bp_element(&array, index));
        check_size(element, array.stride, sizeof(T), name);
        elements.push_back(*element);
    }
    return elements;
}

// Copies a list of strings that ends with NULL. The list itself may be NULL.
std::vector<std::string> read_strings(const char *const *list);

inline const char *or_empty(const char *text) {
    return text ? text : "";
}

} // namespace backplane::api
