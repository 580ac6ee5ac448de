find_package(CUDAToolkit REQUIRED)

add_library(mock-cuda SHARED mock_driver.cpp)
target_include_directories(mock-cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(mock-cuda PRIVATE Backplane::plugin_api Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(mock-cuda PRIVATE MOCK_CUDA_COMPUTES=false)
target_compile_options(mock-cuda PRIVATE -O0 -U_FORTIFY_SOURCE)
set(mock_folder "${PROJECT_BINARY_DIR}/test/lib/mock-cuda")
if(WIN32)
    set_target_properties(mock-cuda PROPERTIES
        PREFIX "" OUTPUT_NAME nvcuda RUNTIME_OUTPUT_DIRECTORY "${mock_folder}")
else()
    set_target_properties(mock-cuda PROPERTIES
        OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${mock_folder}")
endif()

add_cuda_build(cuda-12 12 12080)
add_cuda_build(cuda-13 13 13000)
add_cuda_build(cuda-local local 12040)
set_target_properties(cuda-12 cuda-13 cuda-local PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")

backplane_add_test(cuda
    SOURCES running_test.cpp runtime_test.cpp
    POSIX kernels_test.cpp loader_test.cpp "${PROJECT_SOURCE_DIR}/plugins/cuda/diagnosis.cpp"
    WINDOWS loader_windows_test.cpp
    LIBRARIES backplane_devices backplane_tiny_model nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS}
    DEPENDS host cpu-baseline cuda cuda-12 cuda-13 cuda-local mock-cuda)
target_include_directories(test-cuda PRIVATE "${PROJECT_SOURCE_DIR}/plugins")

find_file(BACKPLANE_CUDA_STUB libcuda.so NO_DEFAULT_PATH
    PATHS "${CUDAToolkit_LIBRARY_DIR}/stubs" "${CUDAToolkit_BIN_DIR}/../lib64/stubs")
mark_as_advanced(BACKPLANE_CUDA_STUB)
set_source_files_properties(loader_test.cpp PROPERTIES COMPILE_DEFINITIONS
    "BACKPLANE_CUDA_STUB=\"${BACKPLANE_CUDA_STUB}\";BACKPLANE_CUDA_MAJOR=${CUDAToolkit_VERSION_MAJOR}")

# A kernel that uses the copy engine, for the newest cards, whichever the plugin is built for.
if(NOT WIN32 AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(cubin "${PROJECT_BINARY_DIR}/test/lib/attention_prefill.sm_120.cubin")
    add_custom_command(OUTPUT "${cubin}"
        COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -cubin -std=c++20 --expt-relaxed-constexpr -arch=sm_120
            "-I$<JOIN:$<TARGET_PROPERTY:Backplane::plugin_api,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
            -MD -MF "${cubin}.d" -o "${cubin}"
            "${PROJECT_SOURCE_DIR}/plugins/cuda/kernels/attention_prefill.cu"
        DEPFILE "${cubin}.d"
        COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(test-cuda PRIVATE "${cubin}")
endif()

# Sanitizers do not follow the emulator's changes of stack.
if(NOT WIN32 AND NOT is_sanitized)
    find_package(Boost CONFIG QUIET COMPONENTS context)
    if(TARGET Boost::context)
        add_subdirectory(emulator)
        add_dependencies(test-cuda emulated-cuda)
    endif()
endif()
set_property(SOURCE kernels_test.cpp PROPERTY COMPILE_DEFINITIONS
    BACKPLANE_TEST_FULL=$<BOOL:${BACKPLANE_TEST_FULL}>)
