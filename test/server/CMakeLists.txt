backplane_add_test(server
    SOURCES http_server_test.cpp response_store_test.cpp threads_test.cpp
    LIBRARIES backplane_server backplane_tiny_model
    DEPENDS cpu-baseline mock-gpu)

backplane_add_script("server: bad requests, access and failures" "${Python3_EXECUTABLE}" http_test.py)
backplane_add_script("server: many clients, the log and stopping" "${Python3_EXECUTABLE}" load_test.py)
backplane_add_script("server: every parameter, by OpenAI's client" "${BACKPLANE_TEST_PYTHON}" openai_test.py)
backplane_add_script("server: Responses, by OpenAI's client" "${BACKPLANE_TEST_PYTHON}" responses_test.py)
backplane_add_script("server: Messages, by Anthropic's client" "${BACKPLANE_TEST_PYTHON}" anthropic_test.py)
backplane_add_script("server: every route, by Ollama's client" "${BACKPLANE_TEST_PYTHON}" ollama_test.py)
backplane_add_script("server: embeddings and ranking" "${Python3_EXECUTABLE}" embeddings_test.py)
backplane_add_script("server: front ends, editors and agents" "${Python3_EXECUTABLE}" requests_test.py)
backplane_add_script("cli: what reaches a terminal or a pipe" "${Python3_EXECUTABLE}" output_test.py)
backplane_add_script("server: several models" "${Python3_EXECUTABLE}" pool_test.py)
backplane_add_script("server: the page, in Chromium" "${Python3_EXECUTABLE}" page_test.py)
backplane_add_script("cli: llama.cpp's options" "${Python3_EXECUTABLE}" llama_options_test.py)
backplane_add_script("cli: models by name" "${Python3_EXECUTABLE}" local_models_test.py)
if(BACKPLANE_TEST_FULL)
    backplane_add_script("server: three models in turn for five minutes" "${Python3_EXECUTABLE}" pool_soak.py)
    backplane_add_script("server: 2,000 connections for five minutes" "${Python3_EXECUTABLE}" soak.py)
endif()
