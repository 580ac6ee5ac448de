#include "file.hpp"

#include <cerrno>
#include <random>
#include <system_error>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "file_error.hpp"

namespace backplane {
namespace {

// Only through this folder can a file without a name be given one.
constexpr auto own_descriptors = "/proc/self/fd";

std::string last_error() {
    return std::generic_category().message(errno);
}

} // namespace

InputFile::InputFile(std::filesystem::path path, bool map) : path_(std::move(path)) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor_ < 0) {
        throw FileError(path_, "cannot open it: {}", last_error());
    }
    struct stat status{};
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
}

InputFile::~InputFile() {
    if (mapping_) {
        ::munmap(mapping_, size_);
    }
    ::close(descriptor_);
}

void InputFile::read(uint64_t offset, std::span<std::byte> destination) const {
    while (!destination.empty()) {
        const ssize_t count = ::pread(descriptor_, destination.data(), destination.size(),
                                      static_cast<off_t>(offset));
        if (count > 0) {
            offset += static_cast<uint64_t>(count);
            destination = destination.subspan(static_cast<size_t>(count));
        } else if (count == 0) {
            throw FileError(path_, "the file shrank while it was being read");
        } else if (errno != EINTR) {
            throw FileError(path_, "cannot read it: {}", last_error());
        }
    }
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
