# The example as it was released with version 1 of the header, built against that header.
add_executable(generate-version-1 frozen/1/generate.c)
target_include_directories(generate-version-1 BEFORE PRIVATE frozen/1 ../plugin-api/frozen/1.0)
target_link_libraries(generate-version-1 PRIVATE Backplane::backplane)
set_target_properties(generate-version-1 PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
add_test(NAME "api: the frozen files are as they were released"
    COMMAND "${CMAKE_COMMAND}" "-Dfolder=${CMAKE_CURRENT_SOURCE_DIR}"
        -P "${PROJECT_SOURCE_DIR}/test/plugin-api/check_frozen.cmake")

backplane_add_test(api
    SOURCES api_test.cpp
    LIBRARIES Backplane::backplane backplane_tiny_model nlohmann_json::nlohmann_json Threads::Threads
    DEPENDS generate-encoder host cpu-baseline example-generate generate-version-1)
target_compile_definitions(test-api PRIVATE
    "API_SOURCE_DIRECTORY=\"${PROJECT_SOURCE_DIR}/host/api\""
    "IS_SANITIZED=${is_sanitized}")

# Windows has no run path, and looks beside the program.
if(WIN32)
    add_custom_target(test-api-library COMMAND "${CMAKE_COMMAND}" -E copy_if_different
        "$<TARGET_FILE:backplane>" "${PROJECT_BINARY_DIR}/test/bin/")
    add_dependencies(test-api test-api-library)
endif()
