// The download of one file, which resumes where it broke off and is verified as it arrives.
#pragma once

#include <filesystem>

#include "http.hpp"

namespace backplane::hub {

struct RemoteFile {
    std::string name;
    std::string url;
    std::string etag;
    uint64_t size = 0;
};

// Completes `partial`, which need not exist. If that fails, the response says why, and `partial`
// holds only bytes that are not known to be wrong.
Response download_file(Http &http, const RemoteFile &file, const std::filesystem::path &partial,
                       std::optional<long> timeout);

} // namespace backplane::hub
