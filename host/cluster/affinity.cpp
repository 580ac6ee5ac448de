#include "affinity.hpp"

#include <cstdlib>
#include <fstream>
#include <map>

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include "words.hpp"

namespace backplane::cluster {
namespace {

// Unasked, Open MPI binds each rank to one core or socket, as suits programs without threads.
bool is_bound_by_default() {
    return std::getenv("OMPI_COMM_WORLD_RANK") &&
           !std::getenv("OMPI_MCA_hwloc_base_binding_policy") &&
           !std::getenv("OMPI_MCA_rmaps_base_mapping_policy") &&
           !std::getenv("PRTE_MCA_hwloc_default_binding_policy");
}

int first_thread_of_core(int thread) {
    std::ifstream siblings(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", thread));
    int first = 0;
    return siblings >> first ? first : thread;
}

} // namespace

std::vector<std::string> claimable_cores() {
    cpu_set_t allowed;
    if (::sched_getaffinity(is_bound_by_default() ? ::getppid() : 0, sizeof allowed, &allowed) !=
        0) {
        return {};
    }
    std::map<int, std::vector<int>> threads_by_core;
    for (int thread = 0; thread < CPU_SETSIZE; ++thread) {
        if (CPU_ISSET(thread, &allowed)) {
            threads_by_core[first_thread_of_core(thread)].push_back(thread);
        }
    }
    std::vector<std::string> cores;
    for (const auto &[first, threads] : threads_by_core) {
        cores.push_back(fmt::to_string(fmt::join(threads, ",")));
    }
    return cores;
}

void keep_to_cores(const std::vector<std::string> &cores) {
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (const std::string &core : cores) {
        for (const std::string &thread : split_list(core, ',')) {
            CPU_SET(std::stoi(thread), &allowed);
        }
    }
    ::sched_setaffinity(0, sizeof allowed, &allowed); // a refusal costs only speed
}

} // namespace backplane::cluster
