#include "worker.hpp"

namespace backplane::check {

// The worker runs in a copy of this process, so that a debugger or an emulator follows it.
ChildProcess start_worker(Worker worker, size_t skipped) {
    return ChildProcess([&](const Parent &parent) {
        worker.send = [&](const Message &message) { parent.send(message); };
        worker.run(skipped);
    });
}

} // namespace backplane::check
