backplane_add_library(registry
    child_process.cpp
    child_process_${system}.cpp
    device.cpp
    device_choice.cpp
    device_memory.cpp
    device_sketch.cpp
    discovery.cpp
    file_trust_${system}.cpp
    graph.cpp
    hidden_cards.cpp
    kernel_cards_${system}.cpp
    known_answer.cpp
    library_file_${system}.cpp
    linked_plugins.cpp
    loaded_plugin.cpp
    plugin_file.cpp
    plugin_table.cpp
    probe.cpp
    probe_memory.cpp
    ranking.cpp
    registration.cpp
    registry.cpp
    session.cpp
    shared_library_${system}.cpp
    standard_output.cpp
    system_state_${system}.cpp
    unused_cards.cpp
    verdict.cpp)
target_link_libraries(backplane_registry
    PUBLIC Backplane::plugin_api backplane_config
    PRIVATE Threads::Threads ${CMAKE_DL_LIBS} $<$<BOOL:${WIN32}>:ntdll>)
set_source_files_properties(linked_plugins.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
