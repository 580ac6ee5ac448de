if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    cmake_minimum_required(VERSION 3.25)
    project(OpenClPlugin LANGUAGES CXX)
    find_package(Backplane REQUIRED)
    find_path(OPENCL_INCLUDE_DIR CL/cl.h REQUIRED)
endif()

# The driver compiles the kernels, so the plugin holds their source.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels.cl)
file(READ kernels.cl source)
file(CONFIGURE OUTPUT kernels.inc @ONLY CONTENT "R\"kernels(@source@)kernels\"\n")

backplane_add_plugin(opencl plugin.cpp)
target_compile_features(opencl PRIVATE cxx_std_20)
target_include_directories(opencl PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_include_directories(opencl SYSTEM PRIVATE "${OPENCL_INCLUDE_DIR}")
target_link_libraries(opencl PRIVATE ${CMAKE_DL_LIBS})

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    backplane_install_plugin(opencl)
endif()
