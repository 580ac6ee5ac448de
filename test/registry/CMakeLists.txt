backplane_add_test(registry
    SOURCES closed_cards_test.cpp graph_test.cpp registry_test.cpp
    LIBRARIES backplane_registry
    DEPENDS mock-plugin no-entry)
