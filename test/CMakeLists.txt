set(BACKPLANE_TEST_DATA "" CACHE PATH "Folder of test models and vocabularies; tests skip without it")
option(BACKPLANE_TEST_FULL "Run the slow tests too" OFF)
string(COMPARE NOTEQUAL "${BACKPLANE_SANITIZE}" "" is_sanitized)
set(test_seconds 900)
if(is_sanitized)
    set(test_seconds 3600)
endif()

# backplane_add_test(<name> SOURCES <file>... [LIBRARIES <target>...] [DEPENDS <target>...]
#                    [POSIX <file>...] [WINDOWS <file>...])
# makes the program test-<name>, and a CTest test of each of its cases. DEPENDS names the programs
# and plugins that it runs. The last two add sources for only one system.
function(backplane_add_test name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;DEPENDS;POSIX;WINDOWS")
    string(TOUPPER ${system} own)
    add_executable(test-${name} ${arg_SOURCES} ${arg_${own}})
    target_link_libraries(test-${name} PRIVATE
        backplane_test_support Catch2::Catch2WithMain ${arg_LIBRARIES})
    set_target_properties(test-${name} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
    # Optimising Catch2's macros takes far longer than running them.
    target_compile_options(test-${name} PRIVATE -O0 -U_FORTIFY_SOURCE)
    if(arg_DEPENDS)
        add_dependencies(test-${name} ${arg_DEPENDS})
    endif()
    catch_discover_tests(test-${name} TEST_PREFIX "${name}: "
        PROPERTIES SKIP_REGULAR_EXPRESSION "Test skipped:" TIMEOUT ${test_seconds})
endfunction()

# ./dev test makes an environment that has the packages of server/requirements.txt.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
set(BACKPLANE_TEST_PYTHON "${Python3_EXECUTABLE}" CACHE FILEPATH "A Python that has OpenAI's client")

# backplane_add_script(<name> <python> <script> [<variable>=<value>...]) makes a test of a script
# that may use server/harness.py.
function(backplane_add_script name python script)
    add_test(NAME "${name}" COMMAND "${python}" -B "${CMAKE_CURRENT_SOURCE_DIR}/${script}")
    set(environment "BUILD_DIRECTORY=${PROJECT_BINARY_DIR}" "TEST_DATA=${BACKPLANE_TEST_DATA}"
        "PYTHONPATH=${PROJECT_SOURCE_DIR}/test/server" ${ARGN})
    set_tests_properties("${name}" PROPERTIES
        ENVIRONMENT "${environment}" SKIP_REGULAR_EXPRESSION "Test skipped:" TIMEOUT ${test_seconds})
endfunction()

# The other tests name the plugins for x86-64.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    add_subdirectory(processors)
    return()
endif()

find_package(Catch2 REQUIRED)
include(Catch)

add_subdirectory(support)

add_subdirectory(plugin-api)
add_subdirectory(plugins)
add_subdirectory(model-loader)
add_subdirectory(config)
add_subdirectory(graph)
add_subdirectory(devices)
add_subdirectory(models)
add_subdirectory(runtime)
add_subdirectory(decode)
add_subdirectory(text)
add_subdirectory(grammar)
add_subdirectory(chat)
add_subdirectory(service)
add_subdirectory(embedding)
add_subdirectory(images)
add_subdirectory(check)
add_subdirectory(api)
add_subdirectory(cli)
if(WIN32)
    add_subdirectory(windows)
else()
    add_subdirectory(hub)
    add_subdirectory(server)
    add_subdirectory(cluster)
    add_subdirectory(packaging)
    add_subdirectory(python)
    add_subdirectory(bench)
    add_subdirectory(fuzz)
endif()
if(BACKPLANE_STATIC AND NOT is_sanitized)
    add_subdirectory(static)
endif()
