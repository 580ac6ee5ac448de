// Comes before every C++ file in a build for Windows.
//
// All our strings are UTF-8, and libstdc++'s path::string() gives UTF-8. But in release 12, a path
// that is made of a string takes each byte for a character. This makes the two directions agree.
#pragma once

#if __cplusplus >= 201703L
#include <filesystem>

#if _GLIBCXX_RELEASE == 12
template <>
inline auto std::filesystem::path::_S_convert(const char *first, const char *last) {
    return __detail::__wstr_from_utf8(std::string_view(first, last - first));
}
#endif
#endif
