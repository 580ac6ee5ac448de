backplane_add_test(decode
    SOURCES allocation_test.cpp draft_head_test.cpp head_folders.cpp engine_test.cpp prefix_cache_test.cpp
        sampled_steps_test.cpp sampler_test.cpp scheduler_test.cpp speculation_test.cpp
        step_inputs_test.cpp
    LIBRARIES backplane_decode backplane_seeded_model backplane_tiny_model
        nlohmann_json::nlohmann_json
    DEPENDS cpu-avx2 cpu-avx512 cpu-baseline mock-gpu)
target_compile_definitions(test-decode PRIVATE
    BACKPLANE_DRAFT_HEADS="${PROJECT_SOURCE_DIR}/test/models/draft_heads.json")
