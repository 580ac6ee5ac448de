// One repository on a Hugging Face server.
#pragma once

#include <stdexcept>

#include "cache.hpp"
#include "http.hpp"

namespace backplane::hub {

// The server gave no answer about the repository, so an older copy is the best there is.
class Unreachable : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

class Hub {
public:
    Hub(const Environment &environment, const ModelSpec &spec);

    Revision main_revision();

    // Fetches what the cache lacks of a file.
    void fetch(const std::string &commit, const std::string &file, const Cache &cache);

private:
    struct RemoteFile {
        std::string name;
        std::string url;
        std::string etag;
        uint64_t size = 0;
    };

    RemoteFile describe(const std::string &commit, const std::string &name);
    void download(const RemoteFile &file, const std::filesystem::path &partial);
    [[noreturn]] void fail(const Response &response, const std::string &thing) const;

    std::string endpoint_;
    std::string repository_;
    Http http_;
};

} // namespace backplane::hub
