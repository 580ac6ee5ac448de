backplane_add_library(huggingface
    decoder.cpp
    folder.cpp
    gemma.cpp
    gpt2.cpp
    gpt_oss.cpp
    llama.cpp
    qwen.cpp
    qwen35.cpp
    rope_settings.cpp
    safetensors.cpp
    special_tokens.cpp
    tensor_names.cpp
    tokenizer_files.cpp
    tokenizer_json.cpp
    tokenizer_pipeline.cpp)
target_link_libraries(backplane_huggingface PUBLIC backplane_loader_common)
