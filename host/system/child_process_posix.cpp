#include "child_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <thread>
#include <utility>

#include <fmt/core.h>

namespace backplane {

class OwnedDescriptor {
public:
    OwnedDescriptor() = default;
    ~OwnedDescriptor() { reset(); }
    OwnedDescriptor(const OwnedDescriptor &) = delete;
    OwnedDescriptor &operator=(const OwnedDescriptor &) = delete;

    void reset(int number = -1);
    int get() const { return number_; }

private:
    int number_ = -1;
};

void OwnedDescriptor::reset(int number) {
    if (const int old = std::exchange(number_, number); old >= 0) {
        close(old);
    }
}

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int channel_number = 3; // in the child

void require(bool succeeded) {
    if (!succeeded) {
        throw std::system_error(errno, std::generic_category());
    }
}

void send_on(int channel, const Message &message) {
    const std::string packet = packet_of(message);
    while (::send(channel, packet.data(), packet.size(), MSG_NOSIGNAL) < 0 && errno == EINTR) {
    }
}

Message receive_on(int channel) {
    ssize_t size = 0;
    while ((size = recv(channel, nullptr, 0, MSG_PEEK | MSG_TRUNC)) < 0 && errno == EINTR) {
    }
    std::string packet(std::max<ssize_t>(size, 0), '\0');
    const bool is_whole = size > 0 && recv(channel, packet.data(), packet.size(), 0) == size;
    return is_whole ? message_in(packet) : Message{};
}

std::string signal_text(int signal) {
    switch (signal) {
    case SIGSEGV:
        return "SIGSEGV (a segmentation fault)";
    case SIGBUS:
        return "SIGBUS (a bus error)";
    case SIGILL:
        return "SIGILL (an illegal instruction)";
    case SIGFPE:
        return "SIGFPE (an arithmetic fault)";
    case SIGABRT:
        return "SIGABRT (an abort)";
    case SIGKILL:
        return "SIGKILL (killed, perhaps for lack of memory)";
    default:
        return fmt::format("signal {}", signal);
    }
}

enum class Link { channel, pipe };

// Both ends lie above the numbers that the child's get, even if our standard streams are closed.
void join(OwnedDescriptor &ours, OwnedDescriptor &theirs, Link link) {
    int ends[2];
    require((link == Link::channel ? socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)
                                   : pipe2(ends, O_CLOEXEC)) == 0);
    ours.reset(ends[0]);
    theirs.reset(ends[1]);
    for (OwnedDescriptor *end : {&ours, &theirs}) {
        end->reset(fcntl(end->get(), F_DUPFD_CLOEXEC, channel_number + 1));
        require(end->get() >= 0);
    }
    fcntl(ours.get(), F_SETFL, O_NONBLOCK);
}

} // namespace

std::string shell_word(const std::string &word) {
    constexpr const char *plain =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./=:,+";
    if (!word.empty() && word.find_first_not_of(plain) == std::string::npos) {
        return word;
    }
    std::string quoted = "'";
    for (const char c : word) {
        quoted += c == '\'' ? "'\\''" : std::string(1, c);
    }
    return quoted + "'";
}

// ---- The child's side --------------------------------------------------------------------------

// The child leads a process group, so that what a plugin starts can be killed with it. Ctrl-C
// therefore reaches only the parent, whose end closes the channel.
Parent::Parent() {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    fcntl(channel_number, F_SETFD, FD_CLOEXEC);
    std::thread([] {
        pollfd hang_up{.fd = channel_number};
        while (poll(&hang_up, 1, -1) <= 0) {
        }
        kill(-getpid(), SIGKILL);
    }).detach();
}

void Parent::send(const Message &message) const {
    send_on(channel_number, message);
}

Message Parent::receive() const {
    return receive_on(channel_number);
}

// ---- The parent's side -------------------------------------------------------------------------

struct ChildProcess::Process {
    bool has_ended() const {
        siginfo_t info{};
        return waitid(P_PID, id, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
    }

    std::string read_output() {
        char piece[65536];
        const ssize_t count = read(output.get(), piece, sizeof piece);
        if (count == 0) {
            output.reset();
        }
        return {piece, static_cast<size_t>(std::max<ssize_t>(count, 0))};
    }

    int id = 0;
    OwnedDescriptor channel;
    OwnedDescriptor output;
};

ChildProcess::ChildProcess(const std::filesystem::path &program, std::vector<std::string> arguments,
                           std::FILE *echo)
    : process_(std::make_unique<Process>()), echo_(echo) {
    arguments.insert(arguments.begin(), program.string());
    std::vector<char *> argv(arguments.size() + 1);
    std::ranges::transform(arguments, argv.begin(), [](std::string &word) { return word.data(); });

    OwnedDescriptor its_channel;
    OwnedDescriptor its_output;
    join(process_->channel, its_channel, Link::channel);
    join(process_->output, its_output, Link::pipe);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, its_output.get(), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, its_output.get(), STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&files, its_channel.get(), channel_number);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const int error =
        posix_spawn(&process_->id, argv[0], &files, &attributes, argv.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) {
        throw std::system_error(error, std::generic_category());
    }
}

ChildProcess::ChildProcess(const std::function<void(const Parent &)> &work)
    : process_(std::make_unique<Process>()) {
    OwnedDescriptor its_channel;
    join(process_->channel, its_channel, Link::channel);
    std::fflush(nullptr);
    const int id = process_->id = fork();
    require(id >= 0);
    setpgid(id, 0); // on both sides, since either may come first
    if (id == 0) {
        process_->channel.reset();
        dup2(STDERR_FILENO, STDOUT_FILENO);
        dup2(its_channel.get(), channel_number);
        [&]() noexcept { work(Parent()); }();
        std::exit(0);
    }
}

ChildProcess::~ChildProcess() {
    finish();
}

Message ChildProcess::receive(Deadline deadline) {
    // A process that the child started may hold the channel open, so silence is looked into.
    constexpr int patience_in_milliseconds = 20;
    do {
        const bool had_ended = process_->has_ended();
        pollfd sources[] = {{process_->channel.get(), POLLIN, 0},
                            {process_->output.get(), POLLIN, 0}};
        if (poll(sources, std::size(sources), had_ended ? 0 : patience_in_milliseconds) < 0) {
            continue;
        }
        if (sources[1].revents != 0) {
            hear_output(process_->read_output());
        }
        if (sources[0].revents != 0) {
            return receive_on(process_->channel.get());
        }
        if (had_ended) {
            return {};
        }
    } while (Clock::now() < deadline);
    ending_.timed_out = true;
    return {};
}

void ChildProcess::send(const Message &message) const {
    send_on(process_->channel.get(), message);
}

const Ending &ChildProcess::finish() {
    const int id = std::exchange(process_->id, 0);
    if (id == 0) {
        return ending_;
    }
    kill(-id, SIGKILL);

    // A process that hangs inside a kernel driver does not die, and must not hold us up.
    const Deadline deadline = Clock::now() + 3s;
    int status = 0;
    int reaped = 0;
    for (auto pause = 20us;
         (reaped = waitpid(id, &status, WNOHANG)) == 0 && Clock::now() < deadline;
         pause = std::min(2 * pause, 5000us)) {
        std::this_thread::sleep_for(pause);
    }
    if (reaped == id && WIFSIGNALED(status)) {
        ending_.crash = signal_text(WTERMSIG(status));
    } else if (reaped == id) {
        ending_.status = WEXITSTATUS(status);
    }
    hear_output(process_->read_output());
    note_last_words();
    return ending_;
}

} // namespace backplane
