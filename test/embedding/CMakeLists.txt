backplane_add_library(seeded_encoder encoder_cases.cpp seeded_encoder.cpp)
target_link_libraries(backplane_seeded_encoder
    PUBLIC backplane_seeded_model backplane_service nlohmann_json::nlohmann_json)
target_compile_definitions(backplane_seeded_encoder PUBLIC
    BACKPLANE_ENCODER_CASES="${CMAKE_CURRENT_SOURCE_DIR}")

add_executable(check-encoders check_encoders.cpp)
add_executable(generate-encoder generate_encoder.cpp)
foreach(program check-encoders generate-encoder)
    target_link_libraries(${program} PRIVATE backplane_seeded_encoder)
    set_target_properties(${program} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
endforeach()

backplane_add_test(embedding
    SOURCES embedding_test.cpp
    LIBRARIES backplane_seeded_encoder backplane_tiny_model
    DEPENDS host cpu-baseline mock-gpu)
