backplane_add_library(test_support run_program.cpp test_files.cpp)
target_link_libraries(backplane_test_support PUBLIC Catch2::Catch2)
set_source_files_properties(test_files.cpp PROPERTIES COMPILE_DEFINITIONS
    "BACKPLANE_BUILD_DIRECTORY=\"${PROJECT_BINARY_DIR}\";BACKPLANE_TEST_DATA=\"${BACKPLANE_TEST_DATA}\"")

backplane_add_library(tiny_model tiny_model.cpp)
target_link_libraries(backplane_tiny_model PUBLIC backplane_loader)

set(example_source "${PROJECT_SOURCE_DIR}/plugin-api/example/example.c")
backplane_add_plugin(mock-plugin mock_plugin.cpp "${example_source}")
target_link_libraries(mock-plugin PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties("${example_source}" PROPERTIES
    COMPILE_DEFINITIONS BP_PLUGIN_ENTRY_NAME=example_reg)

# The same, with no function of the name that the host looks for.
backplane_add_plugin(no-entry "${example_source}")

backplane_add_plugin(mock-gpu mock_gpu.cpp)
target_link_libraries(mock-gpu PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(mock-gpu PRIVATE CPU_BASELINE_PATH="$<TARGET_FILE:cpu-baseline>")
add_dependencies(mock-gpu cpu-baseline)

set_target_properties(mock-plugin no-entry mock-gpu PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")
