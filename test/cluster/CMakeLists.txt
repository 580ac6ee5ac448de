backplane_add_test(cluster
    SOURCES stages_test.cpp
    LIBRARIES backplane_seeded_model backplane_stages backplane_tiny_model
    DEPENDS host)

# MPI's libraries neither free all that they take nor synchronize as the sanitizers can see.
if(TARGET backplane_cluster AND NOT BACKPLANE_SANITIZE)
    backplane_add_script("cluster: jobs under mpirun" "${Python3_EXECUTABLE}" job_test.py
        "MPIEXEC=${MPIEXEC_EXECUTABLE}")
    if(BACKPLANE_TEST_FULL)
        backplane_add_script("cluster: two machines, over TCP" "${BACKPLANE_TEST_PYTHON}"
            network_test.py "MPIEXEC=${MPIEXEC_EXECUTABLE}")
    endif()
endif()
