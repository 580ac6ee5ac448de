backplane_add_test(api
    SOURCES api_test.cpp
    LIBRARIES Backplane::backplane backplane_tiny_model nlohmann_json::nlohmann_json Threads::Threads
    DEPENDS host cpu-baseline example-generate)
target_compile_definitions(test-api PRIVATE
    "API_SOURCE_DIRECTORY=\"${PROJECT_SOURCE_DIR}/host/api\""
    "IS_SANITIZED=${is_sanitized}")
