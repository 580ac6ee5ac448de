// Keeps a process alive when a page of a mapped file cannot be read, as after the file was cut.
//
// POSIX systems report that with SIGBUS. The first guard installs a handler, which turns the whole
// mapping into zeros, so that the computation comes to its end and its result can be refused. Any
// other SIGBUS goes to whatever handled it before. Windows lets nobody cut a mapped file.
#pragma once

#include "file.hpp"

namespace backplane {

struct GuardedMapping;

class MappingGuard {
public:
    // The guard must end before the file's mapping does.
    explicit MappingGuard(const InputFile &file);
    ~MappingGuard();
    MappingGuard(const MappingGuard &) = delete;
    MappingGuard &operator=(const MappingGuard &) = delete;

    bool has_faulted() const;

    // Returns the file whose guarded mapping holds this address, or null.
    static const InputFile *file_at(const void *address);

private:
    GuardedMapping &entry_;
};

} // namespace backplane
