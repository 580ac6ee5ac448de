#include "server_process.hpp"

#include <atomic>
#include <thread>

#include "backplane/win32.hpp"

namespace backplane::server {
namespace {

const HANDLE stop_request = CreateEventW(nullptr, TRUE, FALSE, nullptr);

// A request that is not taken here goes to Windows' own handler, which ends the process.
BOOL WINAPI take_first_request(DWORD /*event*/) {
    static std::atomic<bool> was_asked = false;
    request_stop();
    return !was_asked.exchange(true);
}

} // namespace

// Windows has neither a limit on sockets to raise nor a signal for a closed pipe.
void become_server() {
    SetConsoleCtrlHandler(take_first_request, TRUE);
}

void request_stop() {
    SetEvent(stop_request);
}

void wait_for_stop_request() {
    WaitForSingleObject(stop_request, INFINITE);
}

void exit_after(std::chrono::milliseconds time, int status) {
    std::thread([=] {
        std::this_thread::sleep_for(time);
        TerminateProcess(GetCurrentProcess(), status);
    }).detach();
}

} // namespace backplane::server
