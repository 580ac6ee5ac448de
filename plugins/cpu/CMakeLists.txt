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
    set(family other)
endif()

# Everything but the kernels, compiled once and for the baseline.
add_library(backplane_cpu_runtime STATIC
    attention_phase.cpp encoder_phase.cpp expert_phase.cpp head_matmul_phase.cpp latent_phases.cpp
    linear_phase.cpp memory.cpp processor_${family}.cpp program.cpp read_ahead.cpp
    recurrent_phases.cpp registration.cpp rope.cpp routing_phase.cpp row_phase.cpp
    sampler.cpp thread_pool.cpp top_k_phase.cpp weight.cpp)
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

# An object library of kernels, in the namespace `name`. On x86 the features are the compiler's flags.
# PORTABLE kernels use no intrinsics.
function(add_cpu_kernels name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "PORTABLE" "LANES" "FEATURES;FLAGS;SOURCES")
    set(flags ${arg_FLAGS})
    if(NOT flags AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
        list(TRANSFORM arg_FEATURES PREPEND -m OUTPUT_VARIABLE flags)
    endif()
    set(sources ${arg_SOURCES})
    if(NOT sources)
        set(sources attention.cpp codebook_matmul.cpp float_matmul.cpp lane_attention.cpp
            panel_matmul.cpp quantized_matmul.cpp recurrent.cpp rows.cpp sampling.cpp
            short_matmul.cpp variant.cpp)
    endif()
    list(TRANSFORM sources PREPEND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/")

    set(kernels backplane_cpu_${name}_kernels)
    add_library(${kernels} OBJECT ${sources})
    target_link_libraries(${kernels} PUBLIC backplane_cpu_runtime)
    target_compile_definitions(${kernels} PRIVATE BP_CPU_VARIANT=${name} BP_CPU_LANES=${arg_LANES})
    if(arg_FEATURES MATCHES "vnni")
        target_compile_definitions(${kernels} PRIVATE BP_CPU_VNNI)
    endif()
    if(arg_PORTABLE)
        target_compile_definitions(${kernels} PRIVATE BP_CPU_PORTABLE)
    endif()
    set_target_properties(${kernels} PROPERTIES CPU_LANES ${arg_LANES} CPU_FEATURES "${arg_FEATURES}")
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
endfunction()

# Matmuls on tiles, beside the kernels of AVX-512. The header has the class `Tiles`.
function(add_cpu_tile_kernels name header)
    get_target_property(features backplane_cpu_avx512_kernels CPU_FEATURES)
    add_cpu_kernels(${name} LANES 16 FEATURES ${features} SOURCES tile_matmul.cpp)
    target_compile_definitions(backplane_cpu_${name}_kernels PRIVATE BP_CPU_TILES_HEADER="${header}")
endfunction()

# Makes a plugin of a target that has entry.cpp. It checks at run time for the features of its
# kernels, and for any others given.
function(link_cpu_kernels plugin)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "KERNELS;RANK;TILES" "FEATURES")
    set(kernels backplane_cpu_${arg_KERNELS}_kernels)
    get_target_property(lanes ${kernels} CPU_LANES)
    get_target_property(features ${kernels} CPU_FEATURES)
    list(APPEND features ${arg_FEATURES})
    list(JOIN features " " features)
    target_link_libraries(${plugin} PRIVATE ${kernels})
    target_compile_definitions(${plugin} PRIVATE BP_CPU_VARIANT=${arg_KERNELS} BP_CPU_LANES=${lanes}
        BP_CPU_NAME="${plugin}" BP_CPU_FEATURES="${features}" BP_CPU_RANK=${arg_RANK})
    if(arg_TILES)
        target_link_libraries(${plugin} PRIVATE backplane_cpu_${arg_TILES}_kernels)
        target_compile_definitions(${plugin} PRIVATE BP_CPU_TILES=${arg_TILES})
    endif()
endfunction()

function(add_cpu_plugin plugin)
    backplane_add_plugin(${plugin} entry.cpp)
    link_cpu_kernels(${plugin} ${ARGN})
    backplane_install_plugin(${plugin})
endfunction()

function(add_cpu_variant variant)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "RANK" "")
    add_cpu_kernels(${variant} ${arg_UNPARSED_ARGUMENTS})
    add_cpu_plugin(cpu-${variant} KERNELS ${variant} RANK ${arg_RANK})
endfunction()

if(family STREQUAL "x86")
    add_cpu_variant(baseline LANES 4 RANK 100 FEATURES sse2)
    add_cpu_variant(avx2 LANES 8 RANK 200 FEATURES avx avx2 fma f16c)
    add_cpu_variant(avxvnni LANES 8 RANK 250 FEATURES avx avx2 fma f16c avxvnni)
    add_cpu_variant(avx512 LANES 16 RANK 300
        FEATURES avx avx2 fma f16c avx512f avx512dq avx512bw avx512vl avx512vnni)
    add_cpu_tile_kernels(amx tiles_amx.hpp)
    add_cpu_plugin(cpu-amx KERNELS avx512 TILES amx RANK 400 FEATURES amx-tile amx-bf16)
elseif(family STREQUAL "arm")
    add_cpu_variant(baseline LANES 4 RANK 100 FEATURES neon)
    add_cpu_variant(dotprod LANES 4 RANK 200 FEATURES neon dotprod FLAGS -march=armv8.2-a+dotprod)
else()
    add_cpu_variant(baseline PORTABLE LANES 4 RANK 100)
endif()
