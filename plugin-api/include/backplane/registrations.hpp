// For plugins written in C++ that hold a driver: the lifetime of what the entry point hands out.
// No part of the ABI.
#pragma once

#include <list>
#include <mutex>

#include "backplane/plugin.h"

namespace backplane::plugin {

// A process may register a plugin several times, and `shutdown` does not say whose turn it is, so
// all registrations last until the final one. They are on the heap because a static destructor
// could run after the driver has shut itself down.
//
// The class needs Registration(const bp_host &, void (*shutdown)()), and plugin().
template <class Registration>
class Registrations {
public:
    static const bp_plugin *add(const bp_host &host) {
        std::list<Registration> added;
        const bp_plugin *plugin = added.emplace_back(host, shutdown).plugin();

        const std::lock_guard lock(mutex_);
        if (!all_) {
            all_ = new std::list<Registration>;
        }
        all_->splice(all_->end(), added);
        ++in_use_;
        return plugin;
    }

private:
    static void shutdown() {
        const std::lock_guard lock(mutex_);
        if (--in_use_ == 0) {
            delete all_;
            all_ = nullptr;
        }
    }

    static inline std::mutex mutex_;
    static inline std::list<Registration> *all_ = nullptr;
    static inline size_t in_use_ = 0;
};

} // namespace backplane::plugin
