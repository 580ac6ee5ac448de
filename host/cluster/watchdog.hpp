// Ends the job when a rank falls silent. A launcher notices a process that dies, but not one that
// is frozen, or whose machine has left the network.
#pragma once

#include <thread>

#include "world.hpp"

namespace backplane::cluster {

// The ranks stand in a ring and each listens to the one before it, so only one reports a loss. All
// make it together, and its destructor waits for the previous rank's.
class Watchdog {
public:
    Watchdog(const World &world, double seconds);

private:
    std::jthread thread_;
};

} // namespace backplane::cluster
