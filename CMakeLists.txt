cmake_minimum_required(VERSION 3.25)
project(Backplane VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_INSTALL_DOCDIR share/doc/backplane CACHE STRING "The manual")
include(GNUInstallDirs)
include(CTest)
include(cmake/BuildSettings.cmake)

# Each folder is a target that sees only what it links, so an include that points up fails.
add_subdirectory(plugin-api)
add_subdirectory(plugins)
add_subdirectory(model-loader)
add_subdirectory(host)
add_subdirectory(packaging)

if(BUILD_TESTING)
    add_subdirectory(test)
endif()
