backplane_add_library(registry
    child_process.cpp
    device.cpp
    device_choice.cpp
    discovery.cpp
    elf_file.cpp
    file_trust.cpp
    graph.cpp
    hidden_cards.cpp
    kernel_cards.cpp
    known_answer.cpp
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
    shared_library.cpp
    standard_output.cpp
    unused_cards.cpp
    verdict.cpp)
target_link_libraries(backplane_registry
    PUBLIC Backplane::plugin_api backplane_config
    PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
