# What every target needs on Windows, and how a cross build finds its libraries.

# Nothing but Windows' own DLLs is needed at run time, and the same source gives the same bytes.
add_link_options(-static LINKER:--no-insert-timestamp)
add_compile_definitions(PCRE2_STATIC UTF8PROC_STATIC _POSIX_THREAD_SAFE_FUNCTIONS)
add_compile_options(
    -Wa,-mbig-obj # a unit may have more than 32,767 sections
    "$<$<COMPILE_LANGUAGE:CXX>:--include=${CMAKE_CURRENT_LIST_DIR}/utf8_paths.hpp>")

# Programs get the manifest, and the stack that they have on Linux.
set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
enable_language(RC)
add_library(backplane_manifest INTERFACE)
target_sources(backplane_manifest INTERFACE "$<${is_program}:${CMAKE_CURRENT_LIST_DIR}/program.rc>")
link_libraries("$<BUILD_INTERFACE:backplane_manifest>")
add_link_options("$<${is_program}:LINKER:--stack=0x800000>")

list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
set(ENV{PKG_CONFIG_LIBDIR} "${CMAKE_FIND_ROOT_PATH}/lib/pkgconfig")

# Debian's own CMake files for these libraries lead to Linux binaries, and to glibc's headers. So
# find_package is answered here, with the headers alone.
function(offer_headers package target header)
    find_path(${package}_INCLUDE_DIR ${header} REQUIRED)
    add_library(${target} INTERFACE IMPORTED GLOBAL)
    target_include_directories(${target} INTERFACE "${${package}_INCLUDE_DIR}")
    target_compile_definitions(${target} INTERFACE ${ARGN})
    file(TOUCH "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${package}Config.cmake")
endfunction()

offer_headers(fmt fmt::fmt fmt/core.h FMT_HEADER_ONLY)
offer_headers(nlohmann_json nlohmann_json::nlohmann_json nlohmann/json.hpp)
offer_headers(tomlplusplus tomlplusplus::tomlplusplus toml++/toml.h)

if(BUILD_TESTING)
    offer_headers(Catch2 Catch2::Catch2 catch2/catch.hpp)
    list(APPEND CMAKE_MODULE_PATH "${CMAKE_FIND_ROOT_PATH}/lib/cmake/Catch2")
endif()

# CMake's own module does not know what the static libcurl needs.
find_library(CURL_LIBRARY curl REQUIRED)
add_library(CURL::libcurl INTERFACE IMPORTED GLOBAL)
target_include_directories(CURL::libcurl INTERFACE "${CMAKE_FIND_ROOT_PATH}/include")
target_compile_definitions(CURL::libcurl INTERFACE CURL_STATICLIB NOMINMAX)
target_link_libraries(CURL::libcurl INTERFACE "${CURL_LIBRARY}" bcrypt crypt32 ws2_32)
file(TOUCH "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/CURLConfig.cmake")
file(WRITE "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/CURLConfigVersion.cmake"
    "set(PACKAGE_VERSION_COMPATIBLE TRUE)")
