backplane_add_library(test_support run_program.cpp test_files.cpp)
target_link_libraries(backplane_test_support PUBLIC Catch2::Catch2)
set_source_files_properties(test_files.cpp PROPERTIES COMPILE_DEFINITIONS
    "BACKPLANE_BUILD_DIRECTORY=\"${PROJECT_BINARY_DIR}\";BACKPLANE_TEST_DATA=\"${BACKPLANE_TEST_DATA}\"")
