backplane_add_test(api
    SOURCES api_test.cpp
    LIBRARIES Backplane::backplane backplane_tiny_model nlohmann_json::nlohmann_json Threads::Threads
    DEPENDS host cpu-baseline example-generate)
target_compile_definitions(test-api PRIVATE
    "API_SOURCE_DIRECTORY=\"${PROJECT_SOURCE_DIR}/host/api\""
    "IS_SANITIZED=${is_sanitized}")

# Windows has no run path, and looks beside the program.
if(WIN32)
    add_custom_target(test-api-library COMMAND "${CMAKE_COMMAND}" -E copy_if_different
        "$<TARGET_FILE:backplane>" "${PROJECT_BINARY_DIR}/test/bin/")
    add_dependencies(test-api test-api-library)
endif()
