if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    cmake_minimum_required(VERSION 3.25)
    project(BackplaneCpu VERSION 0.1.0 LANGUAGES CXX)
    find_package(Backplane REQUIRED)
endif()
find_package(Threads REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    set(family x86)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    set(family arm)
else()
    message(FATAL_ERROR "The CPU plugins are for x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

# Everything but the kernels, compiled once and for the baseline.
add_library(backplane_cpu_runtime STATIC
    attention_phase.cpp expert_phase.cpp linear_phase.cpp memory.cpp processor_${family}.cpp
    program.cpp recurrent_phases.cpp registration.cpp rope.cpp row_phase.cpp thread_pool.cpp
    weight.cpp)
backplane_add_system_sources(backplane_cpu_runtime machine system)
target_compile_features(backplane_cpu_runtime PUBLIC cxx_std_20)
target_include_directories(backplane_cpu_runtime PUBLIC .)
target_link_libraries(backplane_cpu_runtime PUBLIC Backplane::plugin_api Threads::Threads)
if(WIN32)
    target_link_libraries(backplane_cpu_runtime PRIVATE synchronization)
endif()
target_compile_definitions(backplane_cpu_runtime PRIVATE BP_PLUGIN_VERSION="${PROJECT_VERSION}")
set_target_properties(backplane_cpu_runtime PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# The features are checked at run time. On x86 they are also the compiler's flags.
function(add_cpu_variant variant)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "LANES;RANK" "FEATURES;FLAGS")
    set(flags ${arg_FLAGS})
    if(family STREQUAL "x86")
        list(TRANSFORM arg_FEATURES PREPEND -m OUTPUT_VARIABLE flags)
    endif()
    list(JOIN arg_FEATURES " " features)

    set(kernels backplane_cpu_${variant}_kernels)
    add_library(${kernels} OBJECT
        kernels/attention.cpp kernels/float_matmul.cpp kernels/quantized_matmul.cpp
        kernels/recurrent.cpp kernels/rows.cpp kernels/variant.cpp)
    target_link_libraries(${kernels} PUBLIC backplane_cpu_runtime)
    target_compile_definitions(${kernels} PUBLIC BP_CPU_VARIANT=${variant} BP_CPU_LANES=${arg_LANES})
    # Always optimized and never at link time: a shared inline function left out of line, or moved
    # by the linker, would carry the new instructions into code that runs before the check.
    target_compile_options(${kernels} PRIVATE ${flags} -O3 -fno-lto -fno-math-errno)
    if(MINGW)
        # GCC spills wide registers to a stack that it has aligned to only 16 bytes there.
        target_compile_options(${kernels} PRIVATE -Wa,-muse-unaligned-vector-move)
    endif()
    if(BACKPLANE_SANITIZE)
        # These would check every capture of the inlined lambdas, and take ten minutes a file.
        target_compile_options(${kernels} PRIVATE -g0 -fno-sanitize-address-use-after-scope
            -fno-sanitize=null,alignment,object-size,pointer-overflow)
    endif()
    set_target_properties(${kernels} PROPERTIES
        POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden INTERPROCEDURAL_OPTIMIZATION OFF
        UNITY_BUILD OFF)

    backplane_add_plugin(cpu-${variant} entry.cpp)
    target_link_libraries(cpu-${variant} PRIVATE ${kernels})
    target_compile_definitions(cpu-${variant} PRIVATE
        BP_CPU_NAME="cpu-${variant}" BP_CPU_FEATURES="${features}" BP_CPU_RANK=${arg_RANK})
    backplane_install_plugin(cpu-${variant})
endfunction()

if(family STREQUAL "x86")
    add_cpu_variant(baseline LANES 4 RANK 100 FEATURES sse2)
    add_cpu_variant(avx2 LANES 8 RANK 200 FEATURES avx avx2 fma f16c)
    add_cpu_variant(avx512 LANES 16 RANK 300
        FEATURES avx avx2 fma f16c avx512f avx512dq avx512bw avx512vl avx512vnni)
else()
    add_cpu_variant(baseline LANES 4 RANK 100 FEATURES neon)
    add_cpu_variant(dotprod LANES 4 RANK 200 FEATURES neon dotprod FLAGS -march=armv8.2-a+dotprod)
endif()
