backplane_add_library(legacy
    old_blocks.cpp
    old_model.cpp
    old_vocabulary.cpp
    part.cpp)
target_link_libraries(backplane_legacy PUBLIC backplane_gguf)
