backplane_add_test(loader
    SOURCES folder_test.cpp gguf_test.cpp legacy_test.cpp quantize_test.cpp
        quantized_folder_test.cpp
    POSIX opening_test.cpp
    WINDOWS opening_windows_test.cpp
    LIBRARIES backplane_text backplane_tiny_model nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline cpu-avx2 cpu-avx512)
target_compile_definitions(test-loader PRIVATE
    BACKPLANE_QUANTIZED="${CMAKE_CURRENT_SOURCE_DIR}/quantized.json")

if(NOT WIN32)
    add_library(file-shim MODULE file_shim.cpp)
    target_compile_options(file-shim PRIVATE -U_FORTIFY_SOURCE) # which defines what it replaces
    set_target_properties(file-shim PROPERTIES
        PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")
    add_dependencies(test-loader file-shim)

    add_executable(bus-error bus_error.cpp)
    target_link_libraries(bus-error PRIVATE backplane_loader)
    set_target_properties(bus-error PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")
    backplane_add_test(changed-files
        SOURCES changed_files_test.cpp
        LIBRARIES backplane_decode backplane_seeded_model backplane_tiny_model
        DEPENDS bus-error cpu-baseline mock-gpu)
    backplane_add_script("changed-files: under a server" "${Python3_EXECUTABLE}" served_file_test.py)
endif()
