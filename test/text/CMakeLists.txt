backplane_add_test(text
    SOURCES tokenizer_json_test.cpp tokenizer_test.cpp
    LIBRARIES backplane_text backplane_write nlohmann_json::nlohmann_json
    DEPENDS host)

# The distribution's Python has its python3-jinja2, even where another comes first on the PATH.
find_program(BACKPLANE_JINJA_PYTHON python3 HINTS /usr/bin REQUIRED)
backplane_add_test(templates
    SOURCES jinja_test.cpp
    LIBRARIES backplane_chat nlohmann_json::nlohmann_json)
target_compile_definitions(test-templates PRIVATE
    "PYTHON_WITH_JINJA=\"${BACKPLANE_JINJA_PYTHON}\""
    "RENDER_WITH_JINJA=\"${CMAKE_CURRENT_SOURCE_DIR}/render_with_jinja.py\"")
