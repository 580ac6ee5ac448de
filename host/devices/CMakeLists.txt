backplane_add_library(devices
    device.cpp
    device_choice.cpp
    device_memory.cpp
    device_sketch.cpp
    plugin_source.cpp
    plugin_names.cpp
    known_answer.cpp
    library_file_${system}.cpp
    linked_plugins.cpp
    loaded_plugin.cpp
    pci_names.cpp
    plugin_defects.cpp
    probe.cpp
    registration.cpp
    registry.cpp
    session.cpp
    shared_library_${system}.cpp
    verdict.cpp)
target_link_libraries(backplane_devices
    PUBLIC backplane_config backplane_graph
    PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(linked_plugins.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(probe)
