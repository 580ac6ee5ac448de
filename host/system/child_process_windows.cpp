// The child's standard input is the channel: a pipe on which each packet follows its size.
#include "child_process.hpp"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include <fmt/core.h>

#include "console.hpp"
#include "job_windows.hpp"

namespace backplane {
namespace {

using PacketSize = uint32_t;
using win32::Handle;
using win32::require;

constexpr DWORD pipe_bytes = 65536;

// A process that hangs inside a kernel driver does not die, and must not hold us up.
constexpr DWORD patience_milliseconds = 3000;

HANDLE channel_in_child = nullptr;

std::string framed(const Message &message) {
    const std::string packet = packet_of(message);
    const auto size = static_cast<PacketSize>(packet.size());
    return std::string(reinterpret_cast<const char *>(&size), sizeof size) + packet;
}

// Returns an empty string for an exit status that tells of no crash.
std::string crash_text(DWORD status) {
    constexpr std::pair<DWORD, const char *> known[] = {
        {STATUS_ACCESS_VIOLATION, "an access violation"},
        {STATUS_IN_PAGE_ERROR, "a mapped file could not be read"},
        {STATUS_ILLEGAL_INSTRUCTION, "an illegal instruction"},
        {STATUS_INTEGER_DIVIDE_BY_ZERO, "an arithmetic fault"},
        {STATUS_STACK_OVERFLOW, "a stack overflow"},
        {STATUS_FATAL_APP_EXIT, "an abort"},
        {STATUS_STACK_BUFFER_OVERRUN, "an abort"}}; // as newer C libraries report it
    const std::string name = fmt::format("exception 0x{:08X}", status);
    for (const auto &[code, meaning] : known) {
        if (code == status) {
            return fmt::format("{} ({})", name, meaning);
        }
    }
    const bool is_small = status <= 0xffff || status >= 0xffff0000; // as of exit(-1)
    return is_small ? "" : name;
}

// Our end of a pipe always has a read under way. Only a named pipe can be waited on like that.
class Pipe {
public:
    Pipe() : event_(CreateEventW(nullptr, TRUE, FALSE, nullptr)) {
        std::random_device random;
        const std::wstring name = win32::to_utf16(fmt::format(
            R"(\\.\pipe\backplane-{}-{:08x}{:08x})", GetCurrentProcessId(), random(), random()));
        ours_ = win32::owned(CreateNamedPipeW(
            name.c_str(), PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | FILE_FLAG_FIRST_PIPE_INSTANCE,
            PIPE_REJECT_REMOTE_CLIENTS, 1, pipe_bytes, pipe_bytes, 0, nullptr));
        require(ours_ && event_);
        SECURITY_ATTRIBUTES inherited{.nLength = sizeof inherited, .bInheritHandle = TRUE};
        theirs = win32::owned(CreateFileW(name.c_str(), GENERIC_READ | GENERIC_WRITE, 0, &inherited,
                                          OPEN_EXISTING, 0, nullptr));
        require(theirs != nullptr);
        start_read();
    }

    ~Pipe() {
        if (is_open_) {
            cancel(read_);
        }
    }

    Pipe(const Pipe &) = delete;
    Pipe &operator=(const Pipe &) = delete;

    // The event is set while there is something to take, and null once the other end is closed.
    HANDLE event() const { return is_open_ ? event_.get() : nullptr; }

    // Does not wait.
    std::string take() {
        DWORD count = 0;
        if (!is_open_ || !GetOverlappedResult(ours_.get(), &read_, &count, FALSE)) {
            is_open_ = is_open_ && GetLastError() == ERROR_IO_INCOMPLETE;
            return "";
        }
        std::string piece(buffer_.data(), count);
        start_read();
        return piece;
    }

    void write(const std::string &bytes) const {
        const Handle done(CreateEventW(nullptr, TRUE, FALSE, nullptr));
        OVERLAPPED request{.hEvent = done.get()};
        if (!WriteFile(ours_.get(), bytes.data(), bytes.size(), nullptr, &request) &&
            GetLastError() == ERROR_IO_PENDING) {
            WaitForSingleObject(done.get(), patience_milliseconds);
            cancel(request);
        }
    }

    Handle theirs;

private:
    void start_read() {
        read_ = {.hEvent = event_.get()};
        is_open_ = ReadFile(ours_.get(), buffer_.data(), pipe_bytes, nullptr, &read_) ||
                   GetLastError() == ERROR_IO_PENDING;
    }

    // Returns once the system has let go of the request and its buffer.
    void cancel(OVERLAPPED &request) const {
        DWORD count = 0;
        CancelIoEx(ours_.get(), &request);
        GetOverlappedResult(ours_.get(), &request, &count, TRUE);
    }

    Handle event_;
    Handle ours_;
    OVERLAPPED read_{};
    std::vector<char> buffer_ = std::vector<char>(pipe_bytes);
    bool is_open_ = false;
};

bool read_from_parent(void *destination, size_t size) {
    DWORD count = 0;
    for (size_t done = 0; done < size; done += count) {
        if (!ReadFile(channel_in_child, static_cast<char *>(destination) + done, size - done,
                      &count, nullptr) ||
            count == 0) {
            return false;
        }
    }
    return true;
}

} // namespace

// Backslashes escape only before a quote, and so before the closing one too.
std::string shell_word(const std::string &word) {
    if (!word.empty() && word.find_first_of(" \t\n\v\"'&|<>^();") == std::string::npos) {
        return word;
    }
    std::string quoted = "\"";
    size_t backslashes = 0;
    for (const char c : word) {
        quoted.append(c == '"' ? backslashes + 1 : 0, '\\').push_back(c);
        backslashes = c == '\\' ? backslashes + 1 : 0;
    }
    return quoted.append(backslashes, '\\') + '"';
}

// ---- The child's side --------------------------------------------------------------------------

// A crash ends the process at once, with its code for an exit status, and shows no dialog.
Parent::Parent() {
    DuplicateHandle(GetCurrentProcess(), GetStdHandle(STD_INPUT_HANDLE), GetCurrentProcess(),
                    &channel_in_child, 0, FALSE, DUPLICATE_SAME_ACCESS);
    std::freopen("NUL", "rb", stdin);
    prepare_program();

    SetErrorMode(GetErrorMode() | SEM_NOGPFAULTERRORBOX);
    _set_error_mode(_OUT_TO_STDERR);
    SetUnhandledExceptionFilter([](EXCEPTION_POINTERS *fault) -> LONG {
        TerminateProcess(GetCurrentProcess(), fault->ExceptionRecord->ExceptionCode);
        return EXCEPTION_EXECUTE_HANDLER;
    });
    std::signal(SIGABRT, [](int) { TerminateProcess(GetCurrentProcess(), STATUS_FATAL_APP_EXIT); });
}

void Parent::send(const Message &message) const {
    const std::string bytes = framed(message);
    DWORD count = 0;
    WriteFile(channel_in_child, bytes.data(), bytes.size(), &count, nullptr);
}

Message Parent::receive() const {
    PacketSize size = 0;
    std::string packet(read_from_parent(&size, sizeof size) ? size : 0, '\0');
    return read_from_parent(packet.data(), packet.size()) ? message_in(packet) : Message{};
}

// ---- The parent's side -------------------------------------------------------------------------

struct ChildProcess::Process {
    // Returns an empty message until a whole one has come.
    Message next_message() {
        PacketSize size = 0;
        std::memcpy(&size, received.data(), std::min(sizeof size, received.size()));
        if (received.size() < sizeof size + size) {
            return {};
        }
        Message message = message_in(std::string_view(received).substr(sizeof size, size));
        received.erase(0, sizeof size + size);
        return message;
    }

    Pipe channel;
    Pipe output;
    std::optional<Job> job; // until it is finished
    std::string received;
};

ChildProcess::ChildProcess(const std::filesystem::path &program, std::vector<std::string> arguments,
                           std::FILE *echo)
    : process_(std::make_unique<Process>()), echo_(echo) {
    arguments.insert(arguments.begin(), program.string());
    const Handle its_channel = std::move(process_->channel.theirs);
    const Handle its_output = std::move(process_->output.theirs);
    // It has no console, so Ctrl-C reaches only the parent.
    process_->job.emplace(program, arguments,
                          StandardHandles{its_channel.get(), its_output.get(), its_output.get()},
                          DETACHED_PROCESS);
}

ChildProcess::~ChildProcess() {
    finish();
}

// The end is that of the process, since one that it has started may hold the channel open.
Message ChildProcess::receive(Deadline deadline) {
    Process &child = *process_;
    const HANDLE process = child.job ? child.job->process.get() : nullptr;
    while (true) {
        if (Message message = child.next_message(); !message.empty()) {
            return message;
        }
        const auto left =
            std::chrono::ceil<std::chrono::milliseconds>(deadline - Deadline::clock::now());
        // Of several that are ready the first counts, so no message is lost to the end.
        std::vector<HANDLE> sources = {child.channel.event(), process, child.output.event()};
        std::erase(sources, nullptr);
        const DWORD ready = WaitForMultipleObjects(sources.size(), sources.data(), FALSE,
                                                   std::clamp<int64_t>(left.count(), 0, INT32_MAX));
        const HANDLE source = ready < sources.size() ? sources[ready] : nullptr;
        if (source && source == child.channel.event()) {
            child.received += child.channel.take();
        } else if (source == process) {
            return {};
        } else if (source && left.count() > 0) {
            hear_output(child.output.take());
        } else {
            ending_.timed_out = true;
            return {};
        }
    }
}

void ChildProcess::send(const Message &message) const {
    process_->channel.write(framed(message));
}

const Ending &ChildProcess::finish() {
    const std::optional<Job> child = std::exchange(process_->job, std::nullopt);
    if (!child) {
        return ending_;
    }
    TerminateJobObject(child->job.get(), EXIT_FAILURE);
    DWORD status = 0;
    if (WaitForSingleObject(child->process.get(), patience_milliseconds) == WAIT_OBJECT_0 &&
        GetExitCodeProcess(child->process.get(), &status)) {
        ending_.crash = crash_text(status);
        ending_.status = ending_.crash.empty() ? std::optional<int>(status) : std::nullopt;
    }
    for (std::string piece; !(piece = process_->output.take()).empty();) {
        hear_output(piece);
    }
    note_last_words();
    return ending_;
}

} // namespace backplane
