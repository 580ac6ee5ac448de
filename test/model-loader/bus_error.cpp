// Plays a program that has a model mapped and meets a SIGBUS which is none of the loader's.
//
// Usage: bus-error FILE default|ignore|handle|inspect fault|send
#include <csignal>
#include <string_view>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "file.hpp"

namespace {

const volatile char *own_page = nullptr;

void set_action(std::string_view name) {
    struct sigaction action{};
    action.sa_handler = name == "ignore" ? SIG_IGN : SIG_DFL;
    if (name == "handle") {
        action.sa_handler = [](int) { _exit(10); };
    } else if (name == "inspect") {
        action.sa_flags = SA_SIGINFO;
        action.sa_sigaction = [](int, siginfo_t *info, void *) {
            _exit(info->si_addr == own_page ? 11 : 12);
        };
    }
    sigaction(SIGBUS, &action, nullptr);
}

} // namespace

int main(int argc, char **argv) {
    if (argc != 4) {
        return 2;
    }
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    set_action(argv[2]);

    const backplane::InputFile model(argv[1], true);
    own_page = static_cast<const char *>(
        mmap(nullptr, 1, PROT_READ, MAP_SHARED, open(argv[1], O_RDONLY), 0));
    if (truncate(argv[1], 0) != 0 || *model.mapping() != std::byte{0}) { // This fault is ours.
        return 3;
    }
    return std::string_view(argv[3]) == "send" ? std::raise(SIGBUS) : *own_page;
}
