backplane_add_test(text
    SOURCES tokenizer_json_test.cpp tokenizer_test.cpp
    LIBRARIES backplane_text nlohmann_json::nlohmann_json
    DEPENDS host)
