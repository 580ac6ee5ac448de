# The number rises only if a program built against an earlier release would break.
set(soversion 0)

add_library(backplane_api OBJECT boundary.cpp embed.cpp generate.cpp model.cpp runtime.cpp tokens.cpp)
target_include_directories(backplane_api PRIVATE include)
target_link_libraries(backplane_api PUBLIC backplane_service)

add_library(backplane SHARED)
add_library(Backplane::backplane ALIAS backplane)
target_include_directories(backplane PUBLIC
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_link_libraries(backplane PUBLIC Backplane::plugin_api PRIVATE backplane_api)
target_link_options(backplane PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# It is never unloaded: a driver's threads, or those of a plugin that hangs, may outlive its use.
if(WIN32)
    target_sources(backplane PRIVATE pin_windows.cpp)
    set_source_files_properties(pin_windows.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
    target_link_options(backplane PRIVATE "LINKER:-z,nodelete")
endif()
set_target_properties(backplane PROPERTIES
    SOVERSION ${soversion}
    VERSION ${soversion}.${PROJECT_VERSION_MINOR}.${PROJECT_VERSION_PATCH}
    ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

add_executable(example-generate examples/generate.c)
target_link_libraries(example-generate PRIVATE Backplane::backplane)
set_target_properties(example-generate PROPERTIES
    OUTPUT_NAME generate
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/examples")

install(TARGETS backplane EXPORT BackplaneTargets
    LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
    RUNTIME COMPONENT runtime
    ARCHIVE COMPONENT development)
install(DIRECTORY include/backplane TYPE INCLUDE COMPONENT development)
install(FILES examples/generate.c examples/ask.py
    DESTINATION "${CMAKE_INSTALL_DATADIR}/backplane/examples" COMPONENT development)
