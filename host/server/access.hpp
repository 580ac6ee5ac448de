// Who may use the server.
#pragma once

#include <filesystem>
#include <vector>

#include "http_server.hpp"

namespace backplane::server {

struct Access {
    std::vector<std::string> keys;    // with none, none is asked for
    std::vector<std::string> origins; // of the web pages that may call; "*" for all

    // Both throw an ApiError.
    void check_key(const HttpRequest &request) const;
    void check_origin(const std::string &origin) const;
};

// One on each line. Throws if there is none, since the server would then be open to all.
std::vector<std::string> read_key_file(const std::filesystem::path &path);

} // namespace backplane::server
