backplane_add_library(loader
    encode.cpp
    families.cpp
    file.cpp
    file_${system}.cpp
    foreign_file.cpp
    gguf.cpp
    gguf_writer.cpp
    header_reader.cpp
    huggingface/decoder.cpp
    huggingface/folder.cpp
    huggingface/gemma.cpp
    huggingface/generation_config.cpp
    huggingface/gpt2.cpp
    huggingface/gpt_oss.cpp
    huggingface/llama.cpp
    huggingface/phi3.cpp
    huggingface/qwen.cpp
    huggingface/qwen35.cpp
    huggingface/rope_settings.cpp
    huggingface/special_tokens.cpp
    huggingface/tensor_names.cpp
    huggingface/tokenizer_files.cpp
    huggingface/tokenizer_json.cpp
    huggingface/tokenizer_pipeline.cpp
    json_file.cpp
    k_quants.cpp
    legacy/old_blocks.cpp
    legacy/old_model.cpp
    legacy/old_vocabulary.cpp
    legacy/part.cpp
    memory_lock_${system}.cpp
    metadata.cpp
    load_model.cpp
    model.cpp
    part_files.cpp
    pre_tokenizers.cpp
    quantizer.cpp
    recipes.cpp
    safetensors.cpp
    split_gguf.cpp
    stored_tensor.cpp
    tensor_layouts.cpp
    tensor_views.cpp
    text_steps.cpp)
if(NOT WIN32)
    target_sources(backplane_loader PRIVATE mapping_guard_posix.cpp)
endif()
target_link_libraries(backplane_loader
    PUBLIC Backplane::plugin_api
    PRIVATE nlohmann_json::nlohmann_json Threads::Threads)

# Its search spends its time in sums that may only be vectorized with these.
set_source_files_properties(k_quants.cpp PROPERTIES
    COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")
