// The environment variables that Hugging Face's own tools obey.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace backplane::hub {

struct Environment {
    static Environment of_process();

    std::filesystem::path cache;
    std::filesystem::path own_cache; // Backplane's folder for this user; may be empty
    std::string endpoint;            // with no slash at its end
    bool offline = false;
    bool uses_symlinks = true;
    bool shows_progress = true;

    // How many seconds a server may stay silent about a listing or a file's size, and in a
    // download.
    std::optional<long> metadata_timeout;
    std::optional<long> download_timeout;

    // Each may be empty.
    std::string token;
    std::string ca_file;
    std::string ca_directory;
    std::string proxy;    // the one for the endpoint's scheme
    std::string no_proxy; // the hosts that are reached without it
};

} // namespace backplane::hub
