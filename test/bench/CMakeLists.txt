add_executable(read-bandwidth read_bandwidth.cpp)
target_link_libraries(read-bandwidth PRIVATE fmt::fmt Threads::Threads)
target_compile_options(read-bandwidth PRIVATE -O2)
set_target_properties(read-bandwidth PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")

add_test(NAME "bench: the comparison's arithmetic"
    COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py")

add_executable(mask-bench mask_bench.cpp)
target_link_libraries(mask-bench PRIVATE backplane_grammar nlohmann_json::nlohmann_json)
set_target_properties(mask-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")

add_executable(draft-cost draft_cost.cpp)
target_link_libraries(draft-cost PRIVATE backplane_decode backplane_test_support)
set_target_properties(draft-cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
