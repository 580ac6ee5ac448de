backplane_add_library(test_support
    run_program.cpp run_program_${system}.cpp test_files.cpp test_system_${system}.cpp)
target_link_libraries(backplane_test_support PUBLIC Catch2::Catch2)
set_source_files_properties(test_files.cpp PROPERTIES COMPILE_DEFINITIONS
    "BACKPLANE_BUILD_DIRECTORY=\"${PROJECT_BINARY_DIR}\";BACKPLANE_TEST_DATA=\"${BACKPLANE_TEST_DATA}\"")

if(WIN32)
    target_link_libraries(backplane_test_support PRIVATE Backplane::plugin_api backplane_system)

    add_library(backplane_catch_main STATIC catch_main.cpp)
    add_library(Catch2::Catch2WithMain ALIAS backplane_catch_main)
    target_link_libraries(backplane_catch_main PUBLIC Catch2::Catch2)
    # Without inlining it has so many sections that MinGW takes half a minute to link each test.
    target_compile_options(backplane_catch_main PRIVATE -O1)
endif()

backplane_add_library(tiny_model tiny_model.cpp)
target_link_libraries(backplane_tiny_model PUBLIC backplane_loader backplane_write)

# The example plugin, with its entry point under another name.
add_library(linked-example OBJECT "${PROJECT_SOURCE_DIR}/plugin-api/example/example.c")
target_link_libraries(linked-example PUBLIC Backplane::plugin_api)
target_compile_definitions(linked-example PRIVATE BP_PLUGIN_ENTRY_NAME=example_reg)
if(WIN32)
    # A DLL would export that name beside its own entry point, and no linker option prevents it.
    target_compile_definitions(linked-example PRIVATE dllexport=used)
endif()

backplane_add_library(seeded_model
    random_blocks.cpp seeded_gguf.cpp seeded_heads.cpp seeded_model.cpp seeded_tensors.cpp)
target_link_libraries(backplane_seeded_model
    PUBLIC backplane_loader backplane_write backplane_test_support
    PRIVATE backplane_tiny_model nlohmann_json::nlohmann_json)
target_compile_definitions(backplane_seeded_model PRIVATE
    BACKPLANE_ARCHITECTURE_CASES="${PROJECT_SOURCE_DIR}/test/models/cases.json")

backplane_add_plugin(no-entry $<TARGET_OBJECTS:linked-example>)
backplane_add_plugin(mock-plugin mock_plugin.cpp)
target_link_libraries(mock-plugin PRIVATE linked-example ${CMAKE_DL_LIBS})

add_library(mock-twin MODULE mock_plugin_twin.c)
target_link_libraries(mock-twin PRIVATE linked-example)
set_target_properties(mock-twin PROPERTIES PREFIX "")
if(WIN32)
    target_link_options(mock-twin PRIVATE LINKER:--export-all-symbols)
endif()

backplane_add_plugin(mock-gpu mock_gpu.cpp)
target_link_libraries(mock-gpu PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(mock-gpu PRIVATE CPU_BASELINE_PATH="$<TARGET_FILE:cpu-baseline>")
add_dependencies(mock-gpu cpu-baseline)

set_target_properties(mock-plugin mock-twin no-entry mock-gpu PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")
