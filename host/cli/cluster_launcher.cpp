// --cluster, in a program that is linked without cluster.cpp and MPI.
#include "cluster_flag.hpp"
#include "helper_program.hpp"

namespace backplane {

ClusterRank &join_cluster(const CommandLine &line) {
    become_helper(
        "cluster", line,
        "--cluster needs the package backplane-cluster, or a build that found Open MPI or MPICH");
}

} // namespace backplane
