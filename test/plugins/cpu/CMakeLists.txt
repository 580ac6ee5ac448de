# Few machines have AMX or AVX-VNNI, so these run the same kernels with AVX-512 in their place: one
# with tiles in plain C++, and one with the other encoding of vpdpbusd.
# A third has the portable kernels of other processors. They differ from the real variants only in
# arithmetic, so builds for Windows and with a sanitizer leave them out.
if(NOT WIN32 AND NOT BACKPLANE_SANITIZE)
    add_cpu_tile_kernels(emulated_amx "${CMAKE_CURRENT_SOURCE_DIR}/emulated_tiles.hpp")
    backplane_add_plugin(emulated-amx "${PROJECT_SOURCE_DIR}/plugins/cpu/entry.cpp")
    link_cpu_kernels(emulated-amx KERNELS avx512 TILES emulated_amx RANK 1)

    add_cpu_kernels(emulated_avxvnni LANES 8 FEATURES avx avx2 fma f16c)
    target_compile_definitions(backplane_cpu_emulated_avxvnni_kernels PRIVATE BP_CPU_VNNI)
    backplane_add_plugin(emulated-avxvnni "${PROJECT_SOURCE_DIR}/plugins/cpu/entry.cpp")
    link_cpu_kernels(emulated-avxvnni KERNELS emulated_avxvnni RANK 1 FEATURES avx512vl avx512vnni)

    add_cpu_kernels(emulated_portable PORTABLE LANES 4)
    backplane_add_plugin(emulated-portable "${PROJECT_SOURCE_DIR}/plugins/cpu/entry.cpp")
    link_cpu_kernels(emulated-portable KERNELS emulated_portable RANK 1)

    set(emulated_plugins emulated-amx emulated-avxvnni emulated-portable)
    set_target_properties(${emulated_plugins} PROPERTIES
        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/lib")
    # The linter has seen these sources as cpu-avxvnni.
    set_target_properties(backplane_cpu_emulated_avxvnni_kernels emulated-avxvnni PROPERTIES
        EXPORT_COMPILE_COMMANDS OFF)
endif()

backplane_add_test(cpu
    SOURCES read_ahead_test.cpp thread_pool_test.cpp tile_plan_test.cpp variants_test.cpp
    POSIX machine_test.cpp tile_state_test.cpp
    LIBRARIES backplane_cpu_runtime nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline cpu-avx2 cpu-avxvnni cpu-avx512 cpu-amx ${emulated_plugins})
target_compile_definitions(test-cpu PRIVATE BACKPLANE_SANITIZE="${BACKPLANE_SANITIZE}"
    BACKPLANE_HAS_EMULATED_VARIANTS=$<TARGET_EXISTS:emulated-amx>)

# Apart, since the host and the plugin each have a registration.hpp.
backplane_add_test(cpu-top-k SOURCES top_k_test.cpp LIBRARIES backplane_check DEPENDS cpu-baseline)

foreach(variant avx2 avxvnni avx512 amx)
    file(GENERATE OUTPUT ${variant}-objects.txt
        CONTENT "$<JOIN:$<TARGET_OBJECTS:backplane_cpu_${variant}_kernels>,\n>\n")
endforeach()
