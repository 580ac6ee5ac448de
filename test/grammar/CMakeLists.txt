backplane_add_test(grammar
    SOURCES languages_test.cpp masks_test.cpp schema_test.cpp
    LIBRARIES backplane_grammar Threads::Threads)

if(NOT WIN32)
    backplane_add_script("grammar: answers validate with the jsonschema package"
        "${BACKPLANE_TEST_PYTHON}" answers_test.py)
    backplane_add_script("grammar: the flags of run and chat" "${Python3_EXECUTABLE}" flags_test.py)
endif()
