add_library(backplane_plugin_api INTERFACE)
add_library(Backplane::plugin_api ALIAS backplane_plugin_api)
target_include_directories(backplane_plugin_api INTERFACE
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

include("${CMAKE_CURRENT_SOURCE_DIR}/BackplanePlugin.cmake")

add_subdirectory(example)
