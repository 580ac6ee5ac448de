#include "file.hpp"

#include <atomic>
#include <cerrno>
#include <optional>
#include <random>
#include <system_error>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "file_error.hpp"
#include "mapping_guard.hpp"

namespace backplane {
namespace {

// Only through this folder can a file without a name be given one.
constexpr auto own_descriptors = "/proc/self/fd";

std::string last_error() {
    return std::generic_category().message(errno);
}

bool is_same_time(const timespec &a, const timespec &b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

bool still_names(const std::filesystem::path &path, const struct stat &file) {
    struct stat named{};
    return ::stat(path.c_str(), &named) == 0 && named.st_dev == file.st_dev &&
           named.st_ino == file.st_ino;
}

// The system sets a file's times before it changes the bytes. A program such as `cp -p` may set the
// time of modification back afterwards, but not the time of the last change of status. So a new
// value of that counts as a write too, unless something else explains it.
bool was_written(const std::filesystem::path &path, const struct stat &before,
                 const struct stat &now) {
    if (now.st_size != before.st_size || !is_same_time(now.st_mtim, before.st_mtim)) {
        return true;
    }
    return !is_same_time(now.st_ctim, before.st_ctim) && now.st_nlink == before.st_nlink &&
           now.st_mode == before.st_mode && now.st_uid == before.st_uid &&
           now.st_gid == before.st_gid && still_names(path, before);
}

FileError changed_in_use(const std::filesystem::path &path) {
    return {path, "the file was overwritten or cut while in use; load it again once it is whole, "
                  "and next time write the new file under another name and rename it"};
}

} // namespace

struct InputFile::Watch {
    struct stat opened{};
    std::atomic<bool> was_written = false;
    std::optional<MappingGuard> guard;
};

InputFile::InputFile(std::filesystem::path path, bool map)
    : path_(std::move(path)), watch_(std::make_unique<Watch>()) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor_ < 0) {
        throw FileError(path_, "cannot open it: {}", last_error());
    }
    struct stat &status = watch_->opened;
    if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
        ::close(descriptor_);
        throw FileError(path_, "not a regular file; a model cannot come from a pipe or a device");
    }
    size_ = static_cast<uint64_t>(status.st_size);
    ::posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL); // the kernel reads further ahead
    if (map) {
        void *address = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor_, 0);
        mapping_ = address == MAP_FAILED ? nullptr : static_cast<std::byte *>(address);
    }
    if (mapping_) {
        watch_->guard.emplace(*this);
    }
}

InputFile::~InputFile() {
    watch_->guard.reset();
    if (mapping_) {
        ::munmap(mapping_, size_);
    }
    ::close(descriptor_);
}

const InputFile *InputFile::mapped_at(const void *address) {
    return MappingGuard::file_at(address);
}

void InputFile::check_unchanged() const {
    struct stat now{};
    if (::fstat(descriptor_, &now) != 0) {
        throw FileError(path_, "cannot read it any more: {}", last_error());
    }
    if (watch_->was_written || was_written(path_, watch_->opened, now)) {
        watch_->was_written = true;
        throw changed_in_use(path_);
    }
    if (watch_->guard && watch_->guard->has_faulted()) {
        throw FileError(path_, "a part of it could not be read while in use; check its disk or "
                               "share, and load it again");
    }
}

void InputFile::read(uint64_t offset, std::span<std::byte> destination) const {
    while (!destination.empty()) {
        const ssize_t count = ::pread(descriptor_, destination.data(), destination.size(),
                                      static_cast<off_t>(offset));
        if (count > 0) {
            offset += static_cast<uint64_t>(count);
            destination = destination.subspan(static_cast<size_t>(count));
        } else if (count == 0) {
            throw changed_in_use(path_);
        } else if (errno != EINTR) {
            throw FileError(path_, "cannot read it: {}", last_error());
        }
    }
    check_after_read();
}

OutputFile::OutputFile(std::filesystem::path path) : path_(std::move(path)) {
    // The rename would put a regular file in the place of, say, a device.
    if (std::filesystem::exists(path_) && !std::filesystem::is_regular_file(path_)) {
        throw FileError(path_, "exists and is not a regular file; name a file to write");
    }
    temporary_path_ = fmt::format("{}.{:08x}.partial", path_.string(), std::random_device()());
    if (std::filesystem::exists(own_descriptors)) {
        const std::filesystem::path folder = std::filesystem::absolute(path_).parent_path();
        descriptor_ = ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
    }
    if (descriptor_ < 0) { // as on NFS and FAT
        descriptor_ =
            ::open(temporary_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        has_temporary_name_ = true;
    }
    if (descriptor_ < 0) {
        throw FileError(path_, "cannot create it: {}", last_error());
    }
}

OutputFile::~OutputFile() {
    ::close(descriptor_);
    if (has_temporary_name_) {
        ::unlink(temporary_path_.c_str());
    }
}

void OutputFile::write(uint64_t offset, std::span<const std::byte> source) {
    while (!source.empty()) {
        const ssize_t count =
            ::pwrite(descriptor_, source.data(), source.size(), static_cast<off_t>(offset));
        if (count >= 0) {
            offset += static_cast<uint64_t>(count);
            source = source.subspan(static_cast<size_t>(count));
        } else if (errno != EINTR) {
            throw FileError(path_, "cannot write it: {}", last_error());
        }
    }
}

void OutputFile::commit() {
    const auto check = [&](int status) {
        if (status != 0) {
            throw FileError(path_, "cannot write it: {}", last_error());
        }
    };
    check(::fsync(descriptor_));
    if (!has_temporary_name_) { // a link cannot replace an older file, as the rename does
        check(::linkat(AT_FDCWD, fmt::format("{}/{}", own_descriptors, descriptor_).c_str(),
                       AT_FDCWD, temporary_path_.c_str(), AT_SYMLINK_FOLLOW));
        has_temporary_name_ = true;
    }
    check(::rename(temporary_path_.c_str(), path_.c_str()));
    has_temporary_name_ = false;
}

} // namespace backplane
