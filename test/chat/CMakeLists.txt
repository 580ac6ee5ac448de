backplane_add_test(chat
    SOURCES stop_strings_test.cpp
    LIBRARIES backplane_chat)
