if(NOT TARGET backplane_image_decoder)
    return()
endif()
backplane_add_test(images
    SOURCES adapters_test.cpp front_ends_test.cpp image_files_test.cpp towers_test.cpp
    LIBRARIES backplane_huggingface backplane_seeded_model backplane_service backplane_tiny_model
        backplane_write Backplane::backplane nlohmann_json::nlohmann_json
    DEPENDS cpu-baseline host mock-gpu)
target_compile_definitions(test-images PRIVATE BACKPLANE_TEST_IMAGES="${CMAKE_CURRENT_SOURCE_DIR}"
    BACKPLANE_PYTHON="${BACKPLANE_TEST_PYTHON}")
