// One repository on a Hugging Face server.
#pragma once

#include <functional>
#include <string>

#include "cache.hpp"
#include "http.hpp"

namespace backplane::hub {

class Hub {
public:
    Hub(const Environment &environment, const ModelSpec &spec);

    // Lists the latest commit of main. A server in trouble is waited for only if `has_cached_copy`
    // returns false.
    Revision main_revision(const std::function<bool()> &has_cached_copy);

    // Makes sure that the cache has one of the revision's files intact, and adds to the revision
    // what it learns about that file.
    void fetch(Revision &revision, const std::string &file, Cache &cache);

private:
    Response get_text(const std::string &url, std::optional<long> timeout, std::string &body);
    void retry_text(const std::string &url, Response &response, std::string &body,
                    const std::function<bool()> &has_cached_copy);
    Listing read_tree(const std::string &commit, bool is_needed,
                      const std::function<bool()> &has_cached_copy);
    FileInfo describe(const std::string &url, const std::string &file);
    std::runtime_error failure(const Response &response, const std::string &thing) const;

    const Environment &environment_;
    std::string repository_;
    Http http_;
};

} // namespace backplane::hub
