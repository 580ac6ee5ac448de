backplane_add_test(server
    SOURCES threads_test.cpp
    LIBRARIES backplane_server backplane_tiny_model
    DEPENDS cpu-baseline mock-gpu)

backplane_add_script("server: bad requests, access and failures" "${Python3_EXECUTABLE}" http_test.py)
backplane_add_script("server: every parameter, by OpenAI's client" "${BACKPLANE_TEST_PYTHON}" openai_test.py)
backplane_add_script("cli: what reaches a terminal or a pipe" "${Python3_EXECUTABLE}" output_test.py)
if(BACKPLANE_TEST_FULL)
    backplane_add_script("server: 64 clients for five minutes" "${Python3_EXECUTABLE}" soak.py)
endif()
