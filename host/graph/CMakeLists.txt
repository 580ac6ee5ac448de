backplane_add_library(graph
    builder.cpp graph.cpp partition.cpp row_operations.cpp sequence_operations.cpp)
target_link_libraries(backplane_graph PUBLIC Backplane::plugin_api)
