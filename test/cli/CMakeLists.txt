set(BACKPLANE_TEST_DOWNLOADS OFF CACHE STRING "Models that tests may download: OFF, GPT2 or ALL")
if(NOT BACKPLANE_TEST_DOWNLOADS MATCHES "^(OFF|GPT2|ALL)$")
    message(FATAL_ERROR "BACKPLANE_TEST_DOWNLOADS takes OFF, GPT2 or ALL")
endif()
set_source_files_properties(published_models_test.cpp PROPERTIES
    COMPILE_DEFINITIONS BACKPLANE_TEST_DOWNLOADS="${BACKPLANE_TEST_DOWNLOADS}")

backplane_add_test(cli
    SOURCES chat_test.cpp command_line_test.cpp host_test.cpp profile_test.cpp running_test.cpp
    POSIX published_models_test.cpp terminal_test.cpp
    LIBRARIES backplane_command_line backplane_seeded_model backplane_text backplane_tiny_model
        nlohmann_json::nlohmann_json
        $<$<NOT:$<BOOL:${WIN32}>>:util>
    DEPENDS host cpu-baseline cpu-avx2 cpu-avx512 example mock-gpu mock-plugin)
