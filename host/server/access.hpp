// Who may use the server.
#pragma once

#include <filesystem>
#include <vector>

#include "http_message.hpp"

namespace backplane::server {

// Each check throws an ApiError for a request that it refuses.
struct Access {
    std::vector<std::string> keys;    // with none, no key is asked for
    std::vector<std::string> origins; // of the web pages that may call; "*" for all

    // The names that a request's Host may have besides those of the loopback; "*" for all.
    std::vector<std::string> hosts;

    // Returns a name for the request's key, which is the same for all requests with that key.
    std::string check_key(const HttpRequest &request) const;

    void check_origin(const HttpRequest &request, const std::string &origin) const;
    void check_host(const HttpRequest &request) const;
};

// Returns the key without the white space around it, which HTTP does not carry. Throws
// std::invalid_argument for a key that is empty, or that no header can hold.
std::string checked_key(std::string_view key);

// Reads llama.cpp's list, which has commas between its keys and no white space. The whole text is a
// key too. Throws as checked_key does.
std::vector<std::string> read_key_list(std::string_view list);

// Reads one key from each line, up to a comment. Throws if there is none, since the server would
// then be open to all.
std::vector<std::string> read_key_file(const std::filesystem::path &path);

} // namespace backplane::server
