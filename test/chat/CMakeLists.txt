backplane_add_test(chat
    SOURCES chat_template_test.cpp conversations_test.cpp markers_test.cpp stop_strings_test.cpp
        tool_calls_test.cpp
    LIBRARIES backplane_chat nlohmann_json::nlohmann_json)
target_compile_definitions(test-chat PRIVATE "CHAT_TEMPLATES=\"${CMAKE_CURRENT_SOURCE_DIR}/templates\"")
