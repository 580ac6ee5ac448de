add_subdirectory(common)
add_subdirectory(gguf)
add_subdirectory(huggingface)
add_subdirectory(additions)
add_subdirectory(legacy)
add_subdirectory(write)

backplane_add_library(loader load_model.cpp)
target_link_libraries(backplane_loader
    PUBLIC backplane_additions backplane_gguf
    PRIVATE backplane_huggingface backplane_legacy)
