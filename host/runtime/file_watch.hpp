// Notices when a model's file changes under the weights that run from its mapping.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "file.hpp"
#include "session.hpp"

namespace backplane {

class FileWatch {
public:
    // Returns the source to offer to a plugin. A plugin that reads all `size` bytes of it has a
    // copy of its own, and no longer depends on the file.
    WeightSource follow(WeightSource source, uint64_t size);

    // Call this once every program is compiled, when the plugins have read all that they will copy.
    void finish_loading();

    // Throws if a file that is still in use has changed. A step's results are sound only if this
    // returns after the step has ended. A call before the step keeps it off a file that is cut
    // already, which matters in a program that blocks SIGBUS or has taken it over.
    void check() const;

private:
    struct Followed {
        const InputFile *file; // which the source keeps open
        uint64_t size;
        std::weak_ptr<const std::atomic<uint64_t>> bytes_read; // expires with the source
    };

    std::vector<Followed> followed_;
    std::vector<const InputFile *> files_in_use_;
};

} // namespace backplane
