backplane_add_test(loader
    SOURCES folder_test.cpp gguf_test.cpp quantize_test.cpp
    LIBRARIES backplane_text nlohmann_json::nlohmann_json
    DEPENDS host)
