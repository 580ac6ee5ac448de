backplane_add_test(static
    SOURCES static_test.cpp
    LIBRARIES backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS backplane-archive example-generate host host-static)
target_compile_definitions(test-static PRIVATE BACKPLANE_CMAKE_PROGRAM="${CMAKE_COMMAND}"
    BACKPLANE_LIBDIR="${CMAKE_INSTALL_FULL_LIBDIR}" BACKPLANE_DATADIR="${CMAKE_INSTALL_FULL_DATADIR}")
