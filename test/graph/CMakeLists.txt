backplane_add_test(graph
    SOURCES graph_test.cpp
    LIBRARIES backplane_devices
    DEPENDS cpu-baseline mock-plugin)
