backplane_add_library(registry
    closed_cards.cpp
    device.cpp
    device_choice.cpp
    discovery.cpp
    graph.cpp
    hidden_cards.cpp
    loaded_plugin.cpp
    registry.cpp
    session.cpp
    shared_library.cpp
    standard_output.cpp)
target_link_libraries(backplane_registry
    PUBLIC Backplane::plugin_api backplane_config
    PRIVATE ${CMAKE_DL_LIBS})

# Plugins are found relative to the program, so that an installed tree can be moved.
file(RELATIVE_PATH bin_to_libdir "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_source_files_properties(discovery.cpp PROPERTIES
    COMPILE_DEFINITIONS "BACKPLANE_BIN_TO_LIBDIR=\"${bin_to_libdir}\"")
