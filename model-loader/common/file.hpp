// Reads, maps and writes files. This and memory_lock make all the loader's system calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace backplane {

class InputFile {
public:
    // A file that cannot be mapped is not an error: it has no mapping, and is read.
    explicit InputFile(std::filesystem::path path, bool map = false);
    ~InputFile();
    InputFile(const InputFile &) = delete;
    InputFile &operator=(const InputFile &) = delete;

    const std::filesystem::path &path() const { return path_; }
    uint64_t size() const { return size_; }
    const std::byte *mapping() const { return mapping_; } // of the whole file, or null

    // Returns the open file whose mapping holds this address. The answer is null if there is none,
    // and on Windows, where an open file cannot change.
    static const InputFile *mapped_at(const void *address);

    // Throws if the file was written to or cut since it was opened, or if a page of its mapping
    // could not be read. Whatever was taken from the mapping before a call that returns is sound.
    // A change of the file's name, links, owner or permissions does not count. Safe to call from
    // several threads.
    void check_unchanged() const;

    // Bypasses the mapping, so no page stays resident, and ends with check_unchanged(). Safe to
    // call from several threads.
    void read(uint64_t offset, std::span<std::byte> destination) const;
    std::string read_text(uint64_t offset, size_t size) const;
    std::string read_magic() const; // four bytes, or all of a shorter file

    // Runs `reads`, and checks each file that it read once at the end instead of after every read.
    // A check costs nearly as much as a short read.
    static void read_together(const std::function<void()> &reads);

private:
    void check_after_read() const;

    struct Watch; // what check_unchanged() goes by, where the system lets others write to the file

    std::filesystem::path path_;
    int descriptor_ = -1; // on Windows a handle, of which only 32 bits count
    uint64_t size_ = 0;
    std::byte *mapping_ = nullptr;
    std::unique_ptr<Watch> watch_;
};

// This file appears under its name only once it is whole. Until then it has no name, so that a
// process that is killed leaves nothing. If the file system needs a name it has a temporary one,
// which Windows removes as the process ends.
class OutputFile {
public:
    explicit OutputFile(std::filesystem::path path);
    ~OutputFile(); // without commit(), removes what was written
    OutputFile(const OutputFile &) = delete;
    OutputFile &operator=(const OutputFile &) = delete;

    // Gaps read as zeros. Safe to call from several threads.
    void write(uint64_t offset, std::span<const std::byte> source);
    void commit();

private:
    std::filesystem::path path_;
    std::filesystem::path temporary_path_;
    bool has_temporary_name_ = false;
    int descriptor_ = -1;
};

} // namespace backplane
