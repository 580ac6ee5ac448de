#include "mapping_guard.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include <sys/mman.h>

namespace backplane {

// The handler walks a list of these without a lock. They are reused and never freed.
struct GuardedMapping {
    std::atomic<const std::byte *> begin = nullptr; // set last and cleared first
    std::atomic<uint64_t> size = 0;
    std::atomic<const InputFile *> file = nullptr; // null while the entry is free
    std::atomic<bool> has_faulted = false;
    GuardedMapping *next = nullptr;
};

namespace {

std::atomic<GuardedMapping *> guarded_mappings = nullptr;
struct sigaction earlier_bus_action;

GuardedMapping *guarded_mapping_at(const void *address) {
    for (GuardedMapping *entry = guarded_mappings; entry; entry = entry->next) {
        const std::byte *begin = entry->begin;
        const auto offset =
            reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
        // The second look at `begin` shows that the size was not that of the entry's next user.
        if (begin && offset < entry->size && entry->begin == begin) {
            return entry;
        }
    }
    return nullptr;
}

bool replace_by_zeros(GuardedMapping &entry) {
    entry.has_faulted = true;
    return ::mmap(const_cast<std::byte *>(entry.begin.load()), entry.size, PROT_READ,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

// Does what the system would have done without our handler.
void pass_on(int number, siginfo_t *info, void *context, bool is_fault) {
    const struct sigaction earlier = earlier_bus_action;
    if (earlier.sa_handler == SIG_IGN && !is_fault) {
        return;
    }
    if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
        std::signal(number, SIG_DFL);
        if (!is_fault) { // A fault comes again by itself, with its address.
            std::raise(number);
        }
        return;
    }
    if (earlier.sa_flags & SA_RESETHAND) {
        earlier_bus_action.sa_handler = SIG_DFL;
    }
    if (earlier.sa_flags & SA_SIGINFO) {
        earlier.sa_sigaction(number, info, context);
    } else {
        earlier.sa_handler(number);
    }
}

void on_bus_error(int number, siginfo_t *info, void *context) {
    const int saved_errno = errno;
    const bool is_fault = info->si_code > 0; // A signal that a process sent has no address.
    GuardedMapping *entry = is_fault ? guarded_mapping_at(info->si_addr) : nullptr;
    if (!entry || !replace_by_zeros(*entry)) {
        pass_on(number, info, context, is_fault);
    }
    errno = saved_errno;
}

// The earlier handler is called from ours, so ours blocks the signals that it asked to block.
void install_bus_handler() {
    ::sigaction(SIGBUS, nullptr, &earlier_bus_action);
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_mask = earlier_bus_action.sa_mask;
    action.sa_flags =
        SA_SIGINFO | SA_ONSTACK | (earlier_bus_action.sa_flags & (SA_NODEFER | SA_RESTART));
    ::sigaction(SIGBUS, &action, nullptr);
}

GuardedMapping &take_entry(const InputFile &file) {
    for (GuardedMapping *entry = guarded_mappings; entry; entry = entry->next) {
        if (const InputFile *none = nullptr; entry->file.compare_exchange_strong(none, &file)) {
            return *entry;
        }
    }
    auto *entry = new GuardedMapping{.file = &file, .next = guarded_mappings};
    while (!guarded_mappings.compare_exchange_weak(entry->next, entry)) {
    }
    return *entry;
}

} // namespace

MappingGuard::MappingGuard(const InputFile &file) : entry_(take_entry(file)) {
    static std::once_flag installation;
    std::call_once(installation, install_bus_handler);
    entry_.has_faulted = false;
    entry_.size = file.size();
    entry_.begin = file.mapping();
}

MappingGuard::~MappingGuard() {
    entry_.begin = nullptr;
    entry_.file = nullptr;
}

bool MappingGuard::has_faulted() const {
    return entry_.has_faulted;
}

const InputFile *MappingGuard::file_at(const void *address) {
    const GuardedMapping *entry = guarded_mapping_at(address);
    return entry ? entry->file.load() : nullptr;
}

} // namespace backplane
