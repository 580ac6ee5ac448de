backplane_add_library(huggingface
    band_cache.cpp
    bert.cpp
    decoder.cpp
    deepseek.cpp
    draft_heads.cpp
    float_matrix.cpp
    folder.cpp
    gemma.cpp
    glm4.cpp
    gpt2.cpp
    gpt_oss.cpp
    granite.cpp
    integer_matrix.cpp
    lfm2.cpp
    llama.cpp
    mamba2.cpp
    nemotron.cpp
    olmo.cpp
    quantization.cpp
    qwen.cpp
    qwen35.cpp
    qwen4_exp.cpp
    rope_settings.cpp
    safetensors.cpp
    sentence_modules.cpp
    sentencepiece_model.cpp
    special_tokens.cpp
    tensor_names.cpp
    tensor_records.cpp
    tokenizer_files.cpp
    tokenizer_pipeline.cpp
    vocabulary_files.cpp)
target_link_libraries(backplane_huggingface PUBLIC backplane_loader_common)

find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
target_include_directories(backplane_huggingface SYSTEM PRIVATE "${PROTOZERO_INCLUDE_DIR}")
