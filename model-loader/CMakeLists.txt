backplane_add_library(loader
    encode.cpp
    file.cpp
    foreign_file.cpp
    gguf.cpp
    gguf_writer.cpp
    header_reader.cpp
    huggingface/folder.cpp
    huggingface/gpt2.cpp
    huggingface/llama.cpp
    huggingface/tokenizer_files.cpp
    huggingface/tokenizer_json.cpp
    huggingface/tokenizer_pipeline.cpp
    json_file.cpp
    metadata.cpp
    model.cpp
    pre_tokenizers.cpp
    quantizer.cpp
    safetensors.cpp
    stored_tensor.cpp
    tensor_views.cpp)
target_link_libraries(backplane_loader
    PUBLIC Backplane::plugin_api
    PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
