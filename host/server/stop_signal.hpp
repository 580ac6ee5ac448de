// SIGTERM and SIGINT, as a request to stop.
#pragma once

namespace backplane::server {

// From now on the first of each is only noted. A second ends the process at once.
void catch_stop_signals();

// Returns once one has come.
void wait_for_stop_signal();

} // namespace backplane::server
