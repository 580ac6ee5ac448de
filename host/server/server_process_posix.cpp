#include "server_process.hpp"

#include <csignal>

#include <semaphore.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

namespace backplane::server {
namespace {

// Posting to one is among the few things that a signal's handler may do.
sem_t stop_requests;

volatile std::sig_atomic_t late_exit_status = 0;

void handle_once(int signal, void (*handler)(int)) {
    struct sigaction action{};
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    ::sigaction(signal, &action, nullptr);
}

} // namespace

void become_server() {
    // The usual soft limit is 1,024, for the sake of programs that call select().
    if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        ::setrlimit(RLIMIT_NOFILE, &files);
    }
    std::signal(SIGPIPE, SIG_IGN);

    ::sem_init(&stop_requests, 0, 0);
    for (const int signal : {SIGTERM, SIGINT}) {
        handle_once(signal, [](int) { request_stop(); });
    }
}

void request_stop() {
    ::sem_post(&stop_requests);
}

void wait_for_stop_request() {
    while (::sem_wait(&stop_requests) != 0) {
    }
}

void exit_after(std::chrono::milliseconds time, int status) {
    late_exit_status = status;
    handle_once(SIGALRM, [](int) { ::_exit(late_exit_status); });
    const itimerval timer{
        .it_value = {.tv_sec = time.count() / 1000, .tv_usec = time.count() % 1000 * 1000}};
    ::setitimer(ITIMER_REAL, &timer, nullptr);
}

} // namespace backplane::server
