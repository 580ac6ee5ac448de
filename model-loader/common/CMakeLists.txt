backplane_add_library(loader_common
    base64.cpp
    file.cpp
    file_${system}.cpp
    foreign_file.cpp
    header_reader.cpp
    json_file.cpp
    memory_lock_${system}.cpp
    metadata.cpp
    model.cpp
    model_facts.cpp
    pre_tokenizers.cpp
    scaled_blocks.cpp
    stored_tensor.cpp
    tensor_views.cpp
    text_steps.cpp)
if(NOT WIN32)
    target_sources(backplane_loader_common PRIVATE mapping_guard_posix.cpp)
endif()
target_link_libraries(backplane_loader_common
    PUBLIC Backplane::plugin_api
    PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
