// Tells whether a cached file is intact, and hashes it only if it has changed since it last was.
//
// A file that passes leaves an empty marker, whose name is the checksum with the file's size and
// times. Markers therefore need no lock, and one that is out of date is never looked up.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "revision.hpp"

namespace backplane::hub {

class Verifier {
public:
    // Markers are looked for in all the folders, and go into the first that can be written.
    explicit Verifier(std::vector<std::filesystem::path> folders) : folders_(std::move(folders)) {}

    // Holds the file to as much as `info` knows. `name` stands for the file in messages.
    bool is_intact(const std::filesystem::path &file, const std::string &name,
                   const FileInfo &info);

    // Records that the file, as it is now, has this checksum.
    void remember(const std::filesystem::path &file, const std::string &etag) const;

private:
    bool has_marker(const std::string &marker) const;
    void write_marker(const std::string &marker) const;

    std::vector<std::filesystem::path> folders_;
    std::set<std::string> failed_markers_; // These spare a damaged file a second hashing.
};

} // namespace backplane::hub
