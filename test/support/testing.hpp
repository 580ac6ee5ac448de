// The header that every test includes: Catch2 in either version, and the helpers.
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <iostream>

#include "run_program.hpp"
#include "test_files.hpp"

namespace backplane::test {

using Catch::Matchers::WithinAbs;
using Catch::Matchers::WithinRel;

// CHECK_THAT(text, has_text("part")), or CHECK_THROWS_WITH(call(), has_text("part"))
inline auto has_text(const std::string &part) {
#if CATCH_VERSION_MAJOR >= 3
    return Catch::Matchers::ContainsSubstring(part);
#else
    return Catch::Matchers::Contains(part);
#endif
}

} // namespace backplane::test

// Catch2 v2 cannot skip, so CTest looks for this line. It then ignores the exit status: skip before
// the first assertion of a case.
#define SKIP_UNLESS(condition, reason)                                                             \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            std::cout << "Test skipped: " << (reason) << '\n';                                     \
            return;                                                                                \
        }                                                                                          \
    } while (false)

#define SKIP_ON_WINDOWS(reason) SKIP_UNLESS(!backplane::test::is_windows, reason)

#define SKIP_WITHOUT_TEST_DATA()                                                                   \
    SKIP_UNLESS(backplane::test::has_test_data(), "BACKPLANE_TEST_DATA names no folder")
