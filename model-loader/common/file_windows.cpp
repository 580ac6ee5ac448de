#include "file.hpp"

#include <algorithm>
#include <random>

#include "backplane/win32.hpp"
#include "file_error.hpp"

namespace backplane {
namespace {

constexpr size_t max_bytes_at_once = 1 << 30; // the calls count in 32 bits
constexpr uint64_t read_ahead_bytes = 32 << 20;

// Reads or writes at a position of its own. Without overlapped calls, threads would take turns.
class Transfer {
public:
    Transfer(int descriptor, uint64_t offset)
        : file_(LongToHandle(descriptor)), event_(CreateEventW(nullptr, TRUE, FALSE, nullptr)) {
        request_.Offset = static_cast<DWORD>(offset);
        request_.OffsetHigh = static_cast<DWORD>(offset >> 32);
        request_.hEvent = event_.get();
    }

    // Calls ReadFile or WriteFile. Returns how many bytes it has moved, or 0 for a failure.
    template <class Byte>
    size_t run(auto call, std::span<Byte> bytes) {
        const auto wanted = static_cast<DWORD>(std::min(bytes.size(), max_bytes_at_once));
        DWORD count = 0;
        if (call(file_, bytes.data(), wanted, nullptr, &request_) ||
            GetLastError() == ERROR_IO_PENDING) {
            GetOverlappedResult(file_, &request_, &count, TRUE);
        }
        return count;
    }

private:
    HANDLE file_;
    win32::Handle event_;
    OVERLAPPED request_{};
};

// A read that enters a new stretch of the file asks for the stretch after it. That goes to the file
// cache in large requests, and not into our working set.
void read_ahead(std::span<std::byte> file, uint64_t offset, uint64_t count) {
    const uint64_t stretch = (offset + count) / read_ahead_bytes;
    const uint64_t next = (stretch + 1) * read_ahead_bytes;
    if (stretch != offset / read_ahead_bytes && next < file.size()) {
        WIN32_MEMORY_RANGE_ENTRY range{&file[next], std::min(read_ahead_bytes, file.size() - next)};
        PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
    }
}

// Unlike FILE_FLAG_DELETE_ON_CLOSE, this can be taken back.
bool delete_on_close(int descriptor, bool is_deleted) {
    FILE_DISPOSITION_INFO disposition{is_deleted};
    return SetFileInformationByHandle(LongToHandle(descriptor), FileDispositionInfo, &disposition,
                                      sizeof disposition);
}

// A reader or a virus scanner that has either file open blocks it, usually for a moment.
bool replace(const std::filesystem::path &from, const std::filesystem::path &to) {
    constexpr DWORD longest_pause_milliseconds = 512;
    for (DWORD pause = 1; !MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING);
         pause *= 2) {
        const DWORD error = GetLastError();
        if ((error != ERROR_ACCESS_DENIED && error != ERROR_SHARING_VIOLATION) ||
            pause > longest_pause_milliseconds) {
            return false;
        }
        Sleep(pause);
    }
    return true;
}

} // namespace

// Nothing needs watching, since the file is opened so that nobody can write to it meanwhile.
struct InputFile::Watch {};

const InputFile *InputFile::mapped_at(const void * /*address*/) {
    return nullptr;
}

void InputFile::check_unchanged() const {}

InputFile::InputFile(std::filesystem::path path, bool map) : path_(std::move(path)) {
    win32::Handle file = win32::owned(CreateFileW(
        path_.c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING,
        FILE_FLAG_OVERLAPPED | FILE_FLAG_SEQUENTIAL_SCAN | FILE_FLAG_BACKUP_SEMANTICS, nullptr));
    if (!file) {
        throw FileError(path_, "cannot open it: {}", win32::error_text());
    }
    FILE_STANDARD_INFO status{};
    if (GetFileType(file.get()) != FILE_TYPE_DISK ||
        !GetFileInformationByHandleEx(file.get(), FileStandardInfo, &status, sizeof status) ||
        status.Directory) {
        throw FileError(path_, "not a regular file; a model cannot come from a pipe or a device");
    }
    size_ = static_cast<uint64_t>(status.EndOfFile.QuadPart);
    if (map) {
        const win32::Handle section(
            CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr));
        mapping_ = static_cast<std::byte *>(MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0));
    }
    descriptor_ = HandleToLong(file.release());
}

InputFile::~InputFile() {
    if (mapping_) {
        UnmapViewOfFile(mapping_);
    }
    CloseHandle(LongToHandle(descriptor_));
}

void InputFile::read(uint64_t offset, std::span<std::byte> destination) const {
    if (mapping_) {
        read_ahead({mapping_, size_}, offset, destination.size());
    }
    while (!destination.empty()) {
        Transfer transfer(descriptor_, offset);
        const size_t count = transfer.run(ReadFile, destination);
        if (count == 0 && GetLastError() == ERROR_HANDLE_EOF) {
            throw FileError(path_, "the file shrank while it was being read");
        }
        if (count == 0) {
            throw FileError(path_, "cannot read it: {}", win32::error_text());
        }
        offset += count;
        destination = destination.subspan(count);
    }
}

OutputFile::OutputFile(std::filesystem::path path) : path_(std::move(path)) {
    // Names such as NUL stand for a device in every folder.
    std::error_code ignored;
    if (std::filesystem::is_directory(path_, ignored) ||
        std::filesystem::absolute(path_, ignored).native().starts_with(LR"(\\.\)")) {
        throw FileError(path_, "exists and is not a regular file; name a file to write");
    }
    temporary_path_ = fmt::format("{}.{:08x}.partial", path_.string(), std::random_device()());
    descriptor_ = HandleToLong(CreateFileW(temporary_path_.c_str(), GENERIC_WRITE | DELETE, 0,
                                           nullptr, CREATE_NEW, FILE_FLAG_OVERLAPPED, nullptr));
    if (descriptor_ < 0) {
        throw FileError(path_, "cannot create it: {}", win32::error_text());
    }
    has_temporary_name_ = true;
    delete_on_close(descriptor_, true);
}

OutputFile::~OutputFile() {
    if (descriptor_ >= 0) {
        CloseHandle(LongToHandle(descriptor_));
    }
    if (has_temporary_name_) {
        DeleteFileW(temporary_path_.c_str());
    }
}

void OutputFile::write(uint64_t offset, std::span<const std::byte> source) {
    while (!source.empty()) {
        Transfer transfer(descriptor_, offset);
        const size_t count = transfer.run(WriteFile, source);
        if (count == 0) {
            throw FileError(path_, "cannot write it: {}", win32::error_text());
        }
        offset += count;
        source = source.subspan(count);
    }
}

void OutputFile::commit() {
    if (!FlushFileBuffers(LongToHandle(descriptor_)) || !delete_on_close(descriptor_, false) ||
        !CloseHandle(LongToHandle(std::exchange(descriptor_, -1)))) {
        throw FileError(path_, "cannot write it: {}", win32::error_text());
    }
    if (!replace(temporary_path_, path_)) {
        throw FileError(path_, "cannot replace it: {}; close any program that has it open",
                        win32::error_text());
    }
    has_temporary_name_ = false;
}

} // namespace backplane
