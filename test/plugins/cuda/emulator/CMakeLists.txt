# The plugin's kernels as C++, with cuda_language.hpp in the place of nvcc.
file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/plugins/cuda/kernels/*.cu")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated-kernels OBJECT ${kernels})
target_link_libraries(emulated-kernels PRIVATE Backplane::plugin_api)
target_compile_options(emulated-kernels PRIVATE -O1 -w -fno-strict-aliasing -mf16c -mfma -fno-lto
    "SHELL:-include \"${CMAKE_CURRENT_SOURCE_DIR}/cuda_language.hpp\"")
set_target_properties(emulated-kernels PROPERTIES
    EXPORT_COMPILE_COMMANDS OFF POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)

add_library(emulated-cuda SHARED ../mock_driver.cpp launches.cpp tensor_cores.cpp)
target_compile_definitions(emulated-cuda PRIVATE MOCK_CUDA_COMPUTES=true)
target_compile_options(emulated-cuda PRIVATE -mf16c -mfma -fno-lto)
target_include_directories(emulated-cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulated-cuda PRIVATE
    emulated-kernels Backplane::plugin_api Boost::context Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(emulated-cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD OFF
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib/emulated-cuda")
set_target_properties(emulated-kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
