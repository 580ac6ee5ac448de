// What a server asks of the operating system for its whole process.
#pragma once

#include <chrono>

namespace backplane::server {

// Lets the process open as many connections as the system allows, and outlive the reader of its
// log. From now on the first SIGTERM or SIGINT is a request to stop, and a second ends it at once.
void become_server();

// Any thread may call it.
void request_stop();

void wait_for_stop_request();

// Ends the process with this status after that time, whatever its threads are doing then.
void exit_after(std::chrono::milliseconds time, int status);

} // namespace backplane::server
