// One repository's folder in the cache that Hugging Face's tools share:
//
//     models--OWNER--NAME/blobs/ETAG             the contents of a file
//                        /snapshots/COMMIT/FILE  a link to its blob
//                        /refs/main              the commit last seen
//
// Commits, etags and file names come from a server. Any that could lead elsewhere is refused here.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "model_spec.hpp"

namespace backplane::hub {

struct Revision {
    std::string commit;
    std::vector<std::string> files;
};

class Cache {
public:
    Cache(const std::filesystem::path &root, const ModelSpec &spec);

    // An empty `file` gives the snapshot's folder.
    std::filesystem::path path_of(const std::string &commit, const std::string &file) const;

    // With the files that are here.
    std::optional<Revision> main_revision() const;
    void set_main(const std::string &commit) const;

    // Unless the blob is here already, calls `complete` with the path of what there is of it.
    void add(const std::string &commit, const std::string &file, const std::string &etag,
             const std::function<void(const std::filesystem::path &)> &complete) const;

private:
    std::filesystem::path folder_;
    std::filesystem::path locks_;
};

} // namespace backplane::hub
