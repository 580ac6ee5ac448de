backplane_add_test(cluster
    SOURCES stages_test.cpp
    LIBRARIES backplane_seeded_model backplane_stages backplane_tiny_model
    DEPENDS host)

# MPI's libraries neither free all that they take nor synchronize as the sanitizers can see.
if(TARGET backplane_cluster AND NOT BACKPLANE_SANITIZE)
    add_executable(later-release "${PROJECT_SOURCE_DIR}/host/system/release.cpp")
    target_compile_definitions(later-release PRIVATE BACKPLANE_VERSION="99.0.0")
    target_link_libraries(later-release PRIVATE backplane_rank_main backplane_serve_command)
    set_target_properties(later-release PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test/bin")

    backplane_add_script("cluster: jobs under mpirun" "${Python3_EXECUTABLE}" job_test.py
        "MPIEXEC=${MPIEXEC_EXECUTABLE}")
    if(BACKPLANE_TEST_FULL)
        backplane_add_script("cluster: two machines, over TCP" "${BACKPLANE_TEST_PYTHON}"
            network_test.py "MPIEXEC=${MPIEXEC_EXECUTABLE}")
    endif()
endif()
