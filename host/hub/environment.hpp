// The environment variables that Hugging Face's own tools obey.
#pragma once

#include <filesystem>
#include <string>

namespace backplane::hub {

struct Environment {
    static Environment of_process();

    std::filesystem::path cache;
    std::string endpoint; // with no slash at its end
    bool offline = false;

    // Each may be empty.
    std::string token;
    std::string ca_file;
    std::string ca_directory;
};

} // namespace backplane::hub
