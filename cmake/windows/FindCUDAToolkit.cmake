# The toolkit of the building machine. The plugin takes only its headers, and kernels, which are the
# same on every system. CMake's own module would insist on a CUDA runtime for Windows.
find_program(CUDAToolkit_NVCC_EXECUTABLE nvcc PATHS /usr/local/cuda/bin)
if(CUDAToolkit_NVCC_EXECUTABLE)
    execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "V(([0-9]+)\\.[0-9.]+)" _ "${banner}")
    set(CUDAToolkit_VERSION "${CMAKE_MATCH_1}")
    set(CUDAToolkit_VERSION_MAJOR "${CMAKE_MATCH_2}")

    cmake_path(GET CUDAToolkit_NVCC_EXECUTABLE PARENT_PATH CUDAToolkit_BIN_DIR)
    find_file(CUDAToolkit_HEADER cuda.h NO_CMAKE_FIND_ROOT_PATH
        HINTS "${CUDAToolkit_BIN_DIR}/../include" "${CUDAToolkit_BIN_DIR}/../targets/x86_64-linux/include")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CUDAToolkit
    REQUIRED_VARS CUDAToolkit_NVCC_EXECUTABLE CUDAToolkit_HEADER VERSION_VAR CUDAToolkit_VERSION)

# In a folder of its own, since it may lie among glibc's headers.
if(CUDAToolkit_FOUND)
    set(CUDAToolkit_INCLUDE_DIRS "${CMAKE_BINARY_DIR}/cuda-include")
    configure_file("${CUDAToolkit_HEADER}" "${CUDAToolkit_INCLUDE_DIRS}/cuda.h" COPYONLY)
endif()
