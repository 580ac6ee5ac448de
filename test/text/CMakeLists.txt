backplane_add_test(text
    SOURCES tokenizer_test.cpp
    LIBRARIES backplane_text
    DEPENDS host)
