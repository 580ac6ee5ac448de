backplane_add_test(chat
    SOURCES chat_template_test.cpp markers_test.cpp stop_strings_test.cpp
    LIBRARIES backplane_chat)
