#include "crash_trap.hpp"

#include <csignal>
#include <mutex>
#include <utility>

#include <unistd.h>

namespace backplane {
namespace {

struct TrappedSignal {
    int number;
    const char *cause;
    struct sigaction before{};
    bool is_set = false;
};

TrappedSignal trapped_signals[] = {{SIGSEGV, "died of SIGSEGV (a segmentation fault)"},
                                   {SIGBUS, "died of SIGBUS (a bus error)"},
                                   {SIGILL, "died of SIGILL (an illegal instruction)"},
                                   {SIGFPE, "died of SIGFPE (an arithmetic fault)"},
                                   {SIGABRT, "died of SIGABRT (an abort)"}};

std::mutex traps_mutex;
size_t trap_count = 0;
std::atomic<bool> any_has_sprung = false;

// With this model a handler reads it without allocating, also in a library that was opened late.
__attribute__((tls_model("initial-exec"))) thread_local std::atomic<const char *> *own_cause;

void stop_if_trapped(const char *cause) {
    if (own_cause) {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, nullptr);
        any_has_sprung = true;
        *own_cause = cause;
        while (true) {
            pause();
        }
    }
}

// `exit` destroys the calling thread's objects first, before any that other threads still use.
struct ExitTrap {
    ~ExitTrap() { stop_if_trapped("called exit"); }
};

void on_crash(int number, siginfo_t *details, void *context) {
    for (const TrappedSignal &trapped : trapped_signals) {
        if (trapped.number != number) {
            continue;
        }
        stop_if_trapped(trapped.cause);
        const struct sigaction &before = trapped.before;
        if (before.sa_handler == SIG_DFL || before.sa_handler == SIG_IGN) {
            sigaction(number, &before, nullptr);
            raise(number);
        } else if (before.sa_flags & SA_SIGINFO) {
            before.sa_sigaction(number, details, context);
        } else {
            before.sa_handler(number);
        }
    }
}

} // namespace

// A handler that someone has set on top of ours passes signals on to it, so ours is set only once
// and is then left under that one.
CrashTrap::CrashTrap(std::atomic<const char *> &cause) {
    const std::lock_guard lock(traps_mutex);
    [[maybe_unused]] thread_local const ExitTrap exit_trap;
    own_cause = &cause;
    ++trap_count;
    struct sigaction action{};
    action.sa_sigaction = on_crash;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (TrappedSignal &trapped : trapped_signals) {
        if (!std::exchange(trapped.is_set, true)) {
            sigaction(trapped.number, &action, &trapped.before);
        }
    }
}

CrashTrap::~CrashTrap() {
    const std::lock_guard lock(traps_mutex);
    own_cause = nullptr;
    if (--trap_count != 0) {
        return;
    }
    for (TrappedSignal &trapped : trapped_signals) {
        struct sigaction current{};
        sigaction(trapped.number, nullptr, &current);
        if (current.sa_sigaction == on_crash) {
            sigaction(trapped.number, &trapped.before, nullptr);
            trapped.is_set = false;
        }
    }
}

bool CrashTrap::has_sprung() {
    return any_has_sprung;
}

} // namespace backplane
