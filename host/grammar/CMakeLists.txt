backplane_add_library(grammar
    grammar.cpp)
target_link_libraries(backplane_grammar PUBLIC backplane_decode backplane_text)
