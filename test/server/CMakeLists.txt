backplane_add_test(server
    SOURCES threads_test.cpp
    LIBRARIES backplane_server backplane_tiny_model
    DEPENDS cpu-baseline mock-gpu)

# ./dev test makes an environment that has the packages of requirements.txt.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
set(BACKPLANE_TEST_PYTHON "${Python3_EXECUTABLE}" CACHE FILEPATH "A Python that has OpenAI's client")

function(add_server_script name python script)
    add_test(NAME "server: ${name}" COMMAND "${python}" -B "${CMAKE_CURRENT_SOURCE_DIR}/${script}")
    set_tests_properties("server: ${name}" PROPERTIES
        ENVIRONMENT "BUILD_DIRECTORY=${PROJECT_BINARY_DIR};TEST_DATA=${BACKPLANE_TEST_DATA}"
        SKIP_REGULAR_EXPRESSION "Test skipped:" TIMEOUT 900)
endfunction()

add_server_script("bad requests, access and failures" "${Python3_EXECUTABLE}" http_test.py)
add_server_script("every parameter, by OpenAI's client" "${BACKPLANE_TEST_PYTHON}" openai_test.py)
if(BACKPLANE_TEST_FULL)
    add_server_script("64 clients for five minutes" "${Python3_EXECUTABLE}" soak.py)
endif()
