// What is known about the files of one commit of a repository.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace backplane::hub {

struct FileInfo {
    // Names the file's contents, and is empty until it is known. On Hugging Face it is a checksum.
    std::string etag;
    std::optional<uint64_t> size;

    bool operator==(const FileInfo &) const = default;
};

// The keys are paths inside the repository.
using Listing = std::map<std::string, FileInfo>;

struct Revision {
    std::string commit;
    Listing files;
};

} // namespace backplane::hub
