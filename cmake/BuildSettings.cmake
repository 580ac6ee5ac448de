# Settings for every target. Flags are only ever added to the packager's.

option(BACKPLANE_WERROR "Treat warnings as errors" OFF)
option(BACKPLANE_STATIC "Also make a program and a library that have the backends linked in" OFF)
set(BACKPLANE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize= takes them")

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree has the shape of an installed one.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(BACKPLANE_PLUGIN_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/backplane/plugins")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    add_compile_options(-Wno-restrict) # GCC 12 raises it inside std::string
endif()
if(BACKPLANE_WERROR)
    add_compile_options(-Werror)
endif()
if(BACKPLANE_STATIC)
    add_compile_options(-fno-lto) # the archive must hold machine code, for any linker
endif()
if(BACKPLANE_SANITIZE)
    add_compile_options(-fsanitize=${BACKPLANE_SANITIZE} -fno-sanitize-recover=all
        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${BACKPLANE_SANITIZE})
endif()

# Where the systems differ, a header has two sources: NAME_posix.cpp and NAME_windows.cpp.
if(WIN32)
    set(system windows)
    include("${CMAKE_CURRENT_LIST_DIR}/windows/Settings.cmake")
else()
    set(system posix)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

# backplane_add_library(<name> <source>...) makes backplane_<name> of the current folder.
function(backplane_add_library name)
    add_library(backplane_${name} STATIC ${ARGN})
    target_include_directories(backplane_${name} PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
    target_link_libraries(backplane_${name} PUBLIC fmt::fmt)

    # The macros of <windows.h> must reach no other file.
    list(FILTER ARGN INCLUDE REGEX "_windows\\.cpp$")
    set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# backplane_install_helper(<target> <name> [<component>]) puts a program in libexec/backplane.
function(backplane_install_helper target name)
    list(APPEND ARGN runtime)
    list(GET ARGN 0 component)
    set_target_properties(${target} PROPERTIES
        OUTPUT_NAME ${name}
        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/libexec/backplane")
    install(TARGETS ${target}
        DESTINATION "${CMAKE_INSTALL_LIBEXECDIR}/backplane" COMPONENT ${component})
endfunction()
