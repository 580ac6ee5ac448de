// One repository's folder in the cache that Hugging Face's tools share:
//
//     models--OWNER--NAME/blobs/ETAG              the contents of a file
//                        /snapshots/COMMIT/FILE   a link to its blob, or else the file itself
//                        /refs/main               the commit last seen
//                        /trees/COMMIT.json       huggingface_hub's listing, which we only read
//                        /.backplane/COMMIT.json  our listing
//                        /.backplane/verified/    the markers of verifier.hpp
//
// Commits, etags and file names come from a server. Any that could lead elsewhere is refused here.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "environment.hpp"
#include "model_spec.hpp"
#include "verifier.hpp"

namespace backplane::hub {

class Cache {
public:
    Cache(const Environment &environment, const ModelSpec &spec);

    // An empty `file` gives the snapshot's folder.
    std::filesystem::path path_of(const std::string &commit, const std::string &file) const;

    // Returns what the cache knows of a commit's files. Not all of them need be here.
    Listing listing_of(const std::string &commit) const;

    // Returns the commit of main, then the others from the newest on, except those of other
    // branches and tags.
    std::vector<std::string> commits() const;

    bool has_intact(const std::string &commit, const std::string &file, const FileInfo &info);

    // Puts a file into a snapshot. Unless its contents are here and intact, `complete` gets the
    // path of what there is of them, and must finish and verify them.
    void add(const std::string &commit, const std::string &file, const FileInfo &info,
             const std::function<void(const std::filesystem::path &)> &complete);

    // Makes this the revision that is used offline.
    void set_main(const Revision &revision) const;

private:
    void copy_from_other_snapshot(const std::string &file, const FileInfo &info,
                                  const std::filesystem::path &destination);
    bool link_to_blob(const std::filesystem::path &link, const std::string &etag) const;
    void link_unchanged_models(const Revision &revision) const;
    std::filesystem::path own_listing_path(const std::string &commit) const;

    std::filesystem::path folder_;
    std::filesystem::path locks_;
    bool uses_symlinks_;
    Verifier verifier_;
};

} // namespace backplane::hub
