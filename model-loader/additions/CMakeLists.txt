backplane_add_library(additions
    adapters.cpp
    draft_head_files.cpp
    peft_folder.cpp
    tower_folder.cpp
    tower_tensors.cpp
    towers.cpp)
target_link_libraries(backplane_additions
    PUBLIC backplane_loader_common
    PRIVATE backplane_gguf backplane_huggingface)
