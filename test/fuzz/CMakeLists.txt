set(BACKPLANE_FUZZ_SECONDS 600 CACHE STRING "How long each fuzzer runs")
set(BACKPLANE_FUZZ_SEEDS "${PROJECT_SOURCE_DIR}/build/test/seeds" CACHE PATH
    "Where the tests of another build kept their inputs")

add_custom_target(fuzzers)

# backplane_add_fuzzer(<name> <library>...) makes the program fuzz-<name> of <name>_fuzzer.cpp, and
# a test that runs it on from the inputs that keep_fuzz_seed("<name>", ...) kept. A build without
# libFuzzer only compiles the file, so that it cannot fall behind the code that it calls.
function(backplane_add_fuzzer name)
    if(BACKPLANE_SANITIZE MATCHES fuzzer-no-link)
        add_executable(fuzz-${name} ${name}_fuzzer.cpp)
        target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
        set_target_properties(fuzz-${name} PROPERTIES
            RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
        set(corpus "${CMAKE_CURRENT_BINARY_DIR}/${name}")
        file(MAKE_DIRECTORY "${corpus}")
        add_test(NAME "fuzz: ${name}"
            COMMAND fuzz-${name} -max_total_time=${BACKPLANE_FUZZ_SECONDS} -max_len=16384
                -timeout=10 -malloc_limit_mb=1024 "-artifact_prefix=${corpus}-"
                "${corpus}" "${BACKPLANE_FUZZ_SEEDS}/${name}")
    else()
        add_library(fuzz-${name} OBJECT ${name}_fuzzer.cpp)
    endif()
    target_link_libraries(fuzz-${name} PRIVATE ${ARGN})
    add_dependencies(fuzzers fuzz-${name})
endfunction()

backplane_add_fuzzer(folder backplane_test_support backplane_text)
backplane_add_fuzzer(gguf backplane_test_support backplane_text)
backplane_add_fuzzer(grammar backplane_grammar)
backplane_add_fuzzer(jinja backplane_text)
backplane_add_fuzzer(legacy backplane_test_support backplane_text)
backplane_add_fuzzer(text backplane_test_support backplane_text)
