backplane_add_test(runtime
    SOURCES placement_test.cpp profile_table_test.cpp
    LIBRARIES backplane_runtime backplane_tiny_model
        nlohmann_json::nlohmann_json
    DEPENDS cpu-avx2 cpu-avx512 cpu-baseline mock-gpu)

backplane_add_test(offload
    SOURCES offload_test.cpp
    LIBRARIES backplane_check backplane_decode backplane_seeded_model backplane_tiny_model
        nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline mock-gpu)
foreach(gpu IN ITEMS cuda emulated-cuda vulkan)
    if(TARGET ${gpu})
        add_dependencies(test-offload ${gpu})
    endif()
endforeach()
target_include_directories(test-offload PRIVATE ../models)
target_compile_definitions(test-offload PRIVATE
    BACKPLANE_RECORDED="${PROJECT_SOURCE_DIR}/test/models/recorded.json"
    BACKPLANE_LAVAPIPE="${BACKPLANE_LAVAPIPE}"
    BACKPLANE_TEST_FULL=$<BOOL:${BACKPLANE_TEST_FULL}>
    BACKPLANE_IS_SANITIZED=${is_sanitized})
