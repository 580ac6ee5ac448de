pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

backplane_add_library(text
    byte_level_bpe.cpp
    character_map.cpp
    jinja/arguments.cpp
    jinja/budget.cpp
    jinja/expression_parser.cpp
    jinja/filters.cpp
    jinja/functions.cpp
    jinja/json_reader.cpp
    jinja/lexer.cpp
    jinja/methods.cpp
    jinja/operators.cpp
    jinja/parser.cpp
    jinja/printing.cpp
    jinja/template.cpp
    jinja/text.cpp
    jinja/value.cpp
    markers.cpp
    pair_merger.cpp
    pattern.cpp
    prefix_trie.cpp
    saved_text.cpp
    sentencepiece.cpp
    special_tokens.cpp
    string_index.cpp
    token_limit.cpp
    tokenizer.cpp
    unicode_forms.cpp
    unigram.cpp
    utf8_stream.cpp
    vocabulary.cpp
    word_splitter.cpp
    wordpiece.cpp)
target_link_libraries(backplane_text
    PUBLIC backplane_loader
    PRIVATE nlohmann_json::nlohmann_json PkgConfig::PCRE2 PkgConfig::UTF8PROC)
