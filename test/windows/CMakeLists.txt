backplane_add_test(windows
    SOURCES program_test.cpp
    LIBRARIES backplane_devices backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS backplane cpu-baseline example host mock-plugin)
target_compile_definitions(test-windows PRIVATE
    "API_HEADER=\"${PROJECT_SOURCE_DIR}/host/api/include/backplane/backplane.h\"")

backplane_add_script("windows: pull and serve" "${BACKPLANE_TEST_PYTHON}" helpers_test.py)
