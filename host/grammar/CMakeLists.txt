backplane_add_library(grammar
    character_classes.cpp
    chart.cpp
    definitions.cpp
    gbnf.cpp
    grammar.cpp
    json_document.cpp
    json_formats.cpp
    json_numbers.cpp
    json_rules.cpp
    lark.cpp
    lexer.cpp
    matcher.cpp
    regex.cpp
    regex_automaton.cpp
    regex_parser.cpp
    rules.cpp
    scanner.cpp
    schema_document.cpp
    schema_reader.cpp
    spelling.cpp
    token_table.cpp
    token_trie.cpp
    value_sets.cpp)
target_link_libraries(backplane_grammar
    PUBLIC backplane_decode backplane_text
    PRIVATE nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
