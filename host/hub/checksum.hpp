// The checksums by which the hub names a file's contents. A file in LFS or Xet storage has the
// SHA-256 of its bytes, and any other has the SHA-1 that git gives it as a blob.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "digest.hpp"

namespace backplane::hub {

// Returns false for the ETag of a server that makes up its own.
bool is_checksum(std::string_view etag);

class Checksum {
public:
    // Prepares to hash a file of `size` bytes. An `etag` that is no checksum matches any bytes.
    Checksum(std::string_view etag, uint64_t size);

    void add(std::string_view bytes);
    void add_file(const std::filesystem::path &path, const std::string &progress_label);

    // Ends the hashing, so it may be called only once.
    bool matches();

private:
    std::string expected_;
    std::optional<Digest> digest_;
};

} // namespace backplane::hub
