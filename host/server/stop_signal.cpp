#include "stop_signal.hpp"

#include <csignal>

#include <semaphore.h>

namespace backplane::server {
namespace {

// Posting to one is among the few things that a handler may do.
sem_t signalled;

} // namespace

void catch_stop_signals() {
    ::sem_init(&signalled, 0, 0);
    struct sigaction action{};
    action.sa_handler = [](int) { ::sem_post(&signalled); };
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    ::sigaction(SIGTERM, &action, nullptr);
    ::sigaction(SIGINT, &action, nullptr);
}

void wait_for_stop_signal() {
    while (::sem_wait(&signalled) != 0) {
    }
}

} // namespace backplane::server
