backplane_add_test(registry
    SOURCES graph_test.cpp registry_test.cpp
    LIBRARIES backplane_registry
    DEPENDS mock-plugin no-entry)
