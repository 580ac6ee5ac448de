// This is the helper `check`, which runs a worker of check-plugin. It reads the same settings as
// its parent.
//
//     check FILE FILTER CASE THREADS SKIPPED [KEY=VALUE]...
#include <cstdio>

#include "log.hpp"
#include "worker.hpp"

int main(int argc, char **argv) {
    using namespace backplane;
    constexpr int first_assignment = 6;
    if (argc < first_assignment) {
        std::fputs("This program is Backplane's own. To try a plugin, use check-plugin.\n", stderr);
        return 2;
    }
    const Parent parent;

    set_log_sink([](LogLevel, std::string_view) {}); // the parent has given their warnings
    const Settings settings =
        Settings::from_process_environment({argv + first_assignment, argv + argc});
    set_log_sink({});

    const check::Worker worker{
        .file = argv[1],
        .settings = settings,
        .options = {.filter = argv[2],
                    .thread_count = static_cast<uint32_t>(std::stoul(argv[4])),
                    .name = argv[3]},
        .send = [&](const Message &message) { parent.send(message); }};
    worker.run(std::stoul(argv[5]));
    return 0;
}
