backplane_add_library(loader
    file.cpp
    foreign_file.cpp
    gguf.cpp
    header_reader.cpp
    metadata.cpp
    model.cpp
    pre_tokenizers.cpp
    stored_tensor.cpp)
target_link_libraries(backplane_loader
    PUBLIC Backplane::plugin_api
    PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
