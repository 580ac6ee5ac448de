backplane_add_library(chat
    chat_template.cpp
    conversation.cpp
    reasoning_splitter.cpp
    reply_decoder.cpp
    stop_strings.cpp)
target_link_libraries(backplane_chat PUBLIC backplane_text PRIVATE PkgConfig::UTF8PROC)
