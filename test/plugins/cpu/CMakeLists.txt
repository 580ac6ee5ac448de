backplane_add_test(cpu
    SOURCES thread_pool_test.cpp variants_test.cpp
    POSIX machine_test.cpp
    LIBRARIES backplane_cpu_runtime nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline cpu-avx2 cpu-avx512)
target_compile_definitions(test-cpu PRIVATE BACKPLANE_SANITIZE="${BACKPLANE_SANITIZE}")

foreach(variant avx2 avx512)
    file(GENERATE OUTPUT ${variant}-objects.txt
        CONTENT "$<JOIN:$<TARGET_OBJECTS:backplane_cpu_${variant}_kernels>,\n>\n")
endforeach()
