# Without MPI, so that the tests need none.
backplane_add_library(stages
    fingerprint.cpp layer_split.cpp machine_share.cpp model_slice.cpp step_message.cpp)
target_link_libraries(backplane_stages PUBLIC backplane_decode)

set(BACKPLANE_MPI AUTO CACHE STRING "Build the cluster helper: ON, OFF, or AUTO for where MPI is")
set(MPI_CXX_SKIP_MPICXX ON)
if(BACKPLANE_MPI STREQUAL "AUTO")
    find_package(MPI 3 QUIET COMPONENTS CXX)
elseif(BACKPLANE_MPI)
    find_package(MPI 3 REQUIRED COMPONENTS CXX)
endif()
if(NOT MPI_FOUND)
    if(BACKPLANE_MPI)
        message(STATUS "Cluster helper: left out, since no MPI was found")
    endif()
    return()
endif()
message(STATUS "Cluster helper: built with MPI ${MPI_CXX_VERSION}")

backplane_add_library(ranks affinity.cpp chain.cpp rank.cpp stage.cpp watchdog.cpp world.cpp)
target_link_libraries(backplane_ranks
    PUBLIC backplane_stages nlohmann_json::nlohmann_json
    PRIVATE MPI::MPI_CXX Threads::Threads)
