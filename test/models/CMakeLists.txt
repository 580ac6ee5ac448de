add_executable(generate-model generate_model.cpp)
target_link_libraries(generate-model PRIVATE backplane_seeded_model)
add_executable(check-architectures check_architectures.cpp)
target_link_libraries(check-architectures PRIVATE
    backplane_decode backplane_test_support nlohmann_json::nlohmann_json)
set_target_properties(generate-model check-architectures PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")

backplane_add_test(models
    SOURCES architectures_test.cpp long_rope_test.cpp published_files_test.cpp
        quantized_files_test.cpp
    LIBRARIES backplane_decode backplane_seeded_model backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS cpu-baseline mock-gpu)
target_include_directories(test-models PRIVATE ../decode)
target_compile_definitions(test-models PRIVATE
    BACKPLANE_LONG_ROPE="${CMAKE_CURRENT_SOURCE_DIR}/long_rope.json"
    BACKPLANE_RECORDED="${CMAKE_CURRENT_SOURCE_DIR}/recorded.json"
    BACKPLANE_RELEASED_KEYS="${CMAKE_CURRENT_SOURCE_DIR}/released_keys.json")
