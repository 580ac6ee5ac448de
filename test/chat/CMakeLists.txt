backplane_add_test(chat
    SOURCES chat_test.cpp
    LIBRARIES backplane_text backplane_tiny_model nlohmann_json::nlohmann_json util
    DEPENDS host cpu-baseline)
