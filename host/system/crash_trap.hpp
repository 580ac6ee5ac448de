// Stops a thread for good where it crashes, and lets the rest of the process go on.
#pragma once

#include <atomic>

namespace backplane {

// Guards the thread that makes it, for as long as it lives. Whatever that thread holds at a crash
// stays held, so the code that crashed must never be called again. Crashes of other threads go to
// the handlers that were there before, which are back in place once no trap is left.
class CrashTrap {
public:
    // A crash stores a text in `cause` that completes "it ...".
    explicit CrashTrap(std::atomic<const char *> &cause);
    ~CrashTrap();
    CrashTrap(const CrashTrap &) = delete;
    CrashTrap &operator=(const CrashTrap &) = delete;

    // Returns whether any thread has been stopped. The destructors that run at exit may then crash
    // or hang.
    static bool has_sprung();
};

} // namespace backplane
