backplane_add_library(gguf
    embedder_files.cpp
    families.cpp
    gguf.cpp
    quantizer_traces.cpp
    split_gguf.cpp
    tensor_layouts.cpp)
target_link_libraries(backplane_gguf PUBLIC backplane_loader_common)
