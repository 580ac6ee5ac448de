#include "crash_trap.hpp"

#include <csignal>
#include <mutex>

#include "backplane/win32.hpp"

namespace backplane {
namespace {

std::mutex traps_mutex;
size_t trap_count = 0;
std::atomic<bool> any_has_sprung = false;
LPTOP_LEVEL_EXCEPTION_FILTER filter_before = nullptr;
void (*abort_handler_before)(int) = SIG_DFL;
thread_local std::atomic<const char *> *own_cause;

void stop_if_trapped(const char *cause) {
    if (own_cause) {
        any_has_sprung = true;
        *own_cause = cause;
        Sleep(INFINITE);
    }
}

LONG WINAPI on_unhandled_exception(EXCEPTION_POINTERS *fault) {
    stop_if_trapped(fault->ExceptionRecord->ExceptionCode == STATUS_ACCESS_VIOLATION
                        ? "died of an access violation"
                        : "died of an exception");
    return filter_before ? filter_before(fault) : EXCEPTION_CONTINUE_SEARCH;
}

void on_abort(int number) {
    stop_if_trapped("died of SIGABRT (an abort)");
    if (abort_handler_before != SIG_DFL && abort_handler_before != SIG_IGN) {
        abort_handler_before(number);
    }
}

} // namespace

CrashTrap::CrashTrap(std::atomic<const char *> &cause) {
    const std::lock_guard lock(traps_mutex);
    own_cause = &cause;
    if (trap_count++ == 0) {
        filter_before = SetUnhandledExceptionFilter(on_unhandled_exception);
        abort_handler_before = std::signal(SIGABRT, on_abort);
    }
}

CrashTrap::~CrashTrap() {
    const std::lock_guard lock(traps_mutex);
    own_cause = nullptr;
    if (--trap_count == 0) {
        SetUnhandledExceptionFilter(filter_before);
        std::signal(SIGABRT, abort_handler_before);
    }
}

bool CrashTrap::has_sprung() {
    return any_has_sprung;
}

} // namespace backplane
