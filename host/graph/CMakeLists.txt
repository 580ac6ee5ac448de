backplane_add_library(graph graph.cpp partition.cpp)
target_link_libraries(backplane_graph PUBLIC Backplane::plugin_api)
