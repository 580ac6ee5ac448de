backplane_add_library(chat
    argument_readers.cpp
    chat_template.cpp
    conversation.cpp
    image_reader.cpp
    infill.cpp
    named_templates.cpp
    reasoning_splitter.cpp
    reply_constraint.cpp
    reply_decoder.cpp
    stop_strings.cpp
    template_input.cpp
    template_probes.cpp
    tool_call_parser.cpp
    tool_format.cpp
    tool_grammar.cpp
    tool_parameters.cpp
    tool_set.cpp)
target_link_libraries(backplane_chat
    PUBLIC backplane_grammar backplane_text
    PRIVATE nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
if(TARGET backplane_image_decoder)
    add_dependencies(backplane_chat backplane_image_decoder)
endif()
