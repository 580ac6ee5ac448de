if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    cmake_minimum_required(VERSION 3.25)
    project(BackplaneCuda VERSION 0.1.0 LANGUAGES CXX)
    find_package(Backplane REQUIRED)
    find_package(CUDAToolkit 12 REQUIRED)
endif()

set(BACKPLANE_CUDA_ARCHITECTURES "75;80;86;89;90a;100;120" CACHE STRING
    "GPUs to carry machine code for; those that nvcc does not know are left out")
set(BACKPLANE_CUDA_PTX 80 CACHE STRING "The architecture of the PTX that all other GPUs run")

execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" --list-gpu-code OUTPUT_VARIABLE known)
set(native_flags "")
foreach(architecture IN LISTS BACKPLANE_CUDA_ARCHITECTURES)
    string(REGEX MATCH "^[0-9]+" number "${architecture}")
    if(known MATCHES "sm_${number}\n")
        list(APPEND native_flags "-gencode=arch=compute_${architecture},code=sm_${architecture}")
    endif()
endforeach()
set(portable_flags "-gencode=arch=compute_${BACKPLANE_CUDA_PTX},code=compute_${BACKPLANE_CUDA_PTX}")

# nvcc only preprocesses with it, and cannot with MinGW's. It then takes its own default.
if(NOT MINGW)
    set(host_compiler -ccbin "${CMAKE_CXX_COMPILER}")
endif()

# Kernels become fat binaries that the plugin embeds and hands to the driver, so nothing of the
# toolkit is linked. Private names hold a hash of the source's path, so the compiler is told one that
# is the same in every directory.
set(modules attention_decode attention_prefill cache convolution delta_rule experts head_matmul
    indexer latent_attention linear_large linear_single linear_small reduction router rows sample
    selective_scan top_k weights)
set(fatbins "")
foreach(module IN LISTS modules)
    foreach(kind native portable)
        set(fatbin "${CMAKE_CURRENT_BINARY_DIR}/${module}.${kind}.fatbin")
        add_custom_command(OUTPUT "${fatbin}"
            COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -fatbin -Xfatbin=-compress-all -std=c++20
                --expt-relaxed-constexpr ${host_compiler} ${${kind}_flags}
                -Xcicc=--orig_src_path_name=${module}.cu
                $<$<BOOL:${BACKPLANE_WERROR}>:--Werror=all-warnings>
                "-I$<JOIN:$<TARGET_PROPERTY:Backplane::plugin_api,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
                -MD -MF "${fatbin}.d" -o "${fatbin}" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/${module}.cu"
            DEPENDS kernels/${module}.cu
            DEPFILE "${fatbin}.d"
            COMMAND_EXPAND_LISTS VERBATIM)
        list(APPEND fatbins "${fatbin}")
    endforeach()
    string(APPEND module_list "X(${module}) ")
endforeach()
configure_file(images.cpp.in images.cpp @ONLY)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/images.cpp" PROPERTIES
    OBJECT_DEPENDS "${fatbins}" COMPILE_OPTIONS -fno-lto)

add_library(backplane_cuda_common STATIC
    attention_launches.cpp build.cpp card.cpp context.cpp device_query.cpp diagnosis.cpp driver.cpp
    expert_launches.cpp expert_plan.cpp lanes.cpp latent_launches.cpp linear_launches.cpp phases.cpp
    plan.cpp program.cpp recurrent_launches.cpp registration.cpp row_launches.cpp sampler.cpp
    session.cpp settings.cpp step_timer.cpp weight.cpp
    "${CMAKE_CURRENT_BINARY_DIR}/images.cpp")
if(WIN32)
    # The macros of <windows.h> must reach no other file.
    set_source_files_properties(driver.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
target_compile_features(backplane_cuda_common PUBLIC cxx_std_20)
target_compile_definitions(backplane_cuda_common PRIVATE BP_PLUGIN_VERSION="${PROJECT_VERSION}")
target_include_directories(backplane_cuda_common PUBLIC .)
target_include_directories(backplane_cuda_common SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(backplane_cuda_common PUBLIC Backplane::plugin_api ${CMAKE_DL_LIBS})
set_target_properties(backplane_cuda_common PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# add_cuda_build(<target> <label> <toolkit>) makes cuda.<label>.so, or cuda.so without a label.
function(add_cuda_build target label toolkit)
    backplane_add_plugin(${target} "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/entry.cpp")
    target_link_libraries(${target} PRIVATE backplane_cuda_common)
    target_compile_definitions(${target} PRIVATE
        BP_CUDA_TOOLKIT=${toolkit} BP_CUDA_IS_LOCAL=$<STREQUAL:${label},local>)
    if(label)
        set_target_properties(${target} PROPERTIES OUTPUT_NAME cuda.${label})
    endif()
endfunction()

set(BACKPLANE_CUDA_LABEL "" CACHE STRING
    "Sets this build apart from those against other toolkits; 'local' marks a site's own")
add_cuda_build(cuda "${BACKPLANE_CUDA_LABEL}" CUDA_VERSION)
backplane_install_plugin(cuda)
