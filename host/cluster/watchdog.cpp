#include "watchdog.hpp"

#include <chrono>

#include <fmt/core.h>
#include <mpi.h>

#include "log.hpp"

namespace backplane::cluster {
namespace {

enum Beat { alive, farewell };

constexpr std::chrono::duration<double> tick(0.02);
constexpr uint64_t ticks_per_beat = 10;

// Never waits, since the receiver may be the rank that is lost.
void send_beat(MPI_Comm ring, int to, Beat beat) {
    MPI_Request request;
    MPI_Isend(nullptr, 0, MPI_BYTE, to, beat, ring, &request);
    MPI_Request_free(&request);
}

// Silence is counted in ticks and not by the clock, so that a job can be suspended and resumed.
void watch(const std::stop_token &stop, const World &world, MPI_Comm ring, double seconds) {
    const int next = (world.rank() + 1) % world.size();
    const int previous = (world.rank() + world.size() - 1) % world.size();
    bool speaks = true;
    bool listens = true;
    double silence = 0;
    for (uint64_t ticks = 0; speaks || listens; ++ticks) {
        if (speaks && (stop.stop_requested() || ticks % ticks_per_beat == 0)) {
            speaks = !stop.stop_requested();
            send_beat(ring, next, speaks ? alive : farewell);
        }

        int has_come = 0;
        MPI_Status status;
        MPI_Iprobe(previous, MPI_ANY_TAG, ring, &has_come, &status);
        if (has_come != 0) {
            MPI_Recv(nullptr, 0, MPI_BYTE, previous, status.MPI_TAG, ring, MPI_STATUS_IGNORE);
            listens = status.MPI_TAG != farewell;
            silence = 0;
        } else if (listens && silence > seconds) {
            log_error(fmt::format(
                "{} has been silent for {} seconds; check that machine, or raise cluster.timeout",
                world.name(previous), seconds));
            world.abort();
        }
        std::this_thread::sleep_for(tick);
        silence += tick.count();
    }
}

} // namespace

Watchdog::Watchdog(const World &world, double seconds) {
    MPI_Comm ring;
    MPI_Comm_dup(MPI_COMM_WORLD, &ring);
    thread_ = std::jthread([&world, ring, seconds](const std::stop_token &stop) {
        watch(stop, world, ring, seconds);
    });
}

} // namespace backplane::cluster
