# include/ has the C headers, and kit/ the conveniences for plugins written in C++, which are no
# part of the ABI. Both are installed into one folder.
add_library(backplane_plugin_api INTERFACE)
add_library(Backplane::plugin_api ALIAS backplane_plugin_api)
set_target_properties(backplane_plugin_api PROPERTIES EXPORT_NAME plugin_api)
target_include_directories(backplane_plugin_api INTERFACE
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/kit>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

include("${CMAKE_CURRENT_SOURCE_DIR}/BackplanePlugin.cmake")
set(Backplane_PLUGIN_DIR "${CMAKE_INSTALL_LIBDIR}/backplane/plugins" PARENT_SCOPE)

# Outside the plugin directory: as an accelerator it would be chosen by default, and it is slow.
backplane_add_plugin(example example/example.c)
set_target_properties(example PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")

find_path(OPENCL_INCLUDE_DIR CL/cl.h)
mark_as_advanced(OPENCL_INCLUDE_DIR)
if(OPENCL_INCLUDE_DIR AND NOT WIN32)
    add_subdirectory(opencl)
    set_target_properties(opencl PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")
endif()

install(TARGETS backplane_plugin_api EXPORT BackplaneTargets COMPONENT development)
install(DIRECTORY include/backplane kit/backplane TYPE INCLUDE COMPONENT development)
install(FILES BackplanePlugin.cmake exports.map
    DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/Backplane" COMPONENT development)
install(DIRECTORY example/
    DESTINATION "${CMAKE_INSTALL_DATADIR}/backplane/plugin-template" COMPONENT development)
install(DIRECTORY opencl/
    DESTINATION "${CMAKE_INSTALL_DATADIR}/backplane/plugin-opencl" COMPONENT development)
