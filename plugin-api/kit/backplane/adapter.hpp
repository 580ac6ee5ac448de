// What every plugin written in C++ needs: its C function table made from four classes, exceptions
// turned into a status and a message, and the lifetime of its registrations. No part of the ABI.
#pragma once

#include <list>
#include <mutex>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "backplane/helpers.h"

namespace backplane::plugin {

template <class Number>
constexpr Number divide_up(Number value, Number unit) {
    return (value + unit - 1) / unit;
}

template <class Number>
constexpr Number round_up(Number value, Number unit) {
    return divide_up(value, unit) * unit;
}

// Throw this to choose the status; any other exception is BP_FAILED.
class Failure : public std::runtime_error {
public:
    Failure(bp_status status, const std::string &message)
        : std::runtime_error(message), status_(status) {}

    bp_status status() const { return status_; }

private:
    bp_status status_;
};

template <class Function>
bp_status guarded(bp_error *error, Function &&function) noexcept {
    try {
        function();
        return BP_OK;
    } catch (const Failure &failure) {
        return bp_fail(error, failure.status(), failure.what());
    } catch (const std::bad_alloc &) {
        return bp_fail(error, BP_OUT_OF_MEMORY, "out of host memory");
    } catch (const std::exception &exception) {
        return bp_fail(error, BP_FAILED, exception.what());
    }
}

inline void read_weight(const bp_weight_source &source, uint64_t offset, uint64_t size,
                        void *destination) {
    bp_error error{};
    if (const bp_status status = source.read(source.context, offset, size, destination, &error)) {
        throw Failure(status, error.message);
    }
}

// Fills in the version, and the functions from open_session to wait. The classes need:
//
//     Session(const bp_device &, const bp_session_options &)
//     Weight(Session &, const bp_weight_info &, const bp_weight_source &)
//     Cache(Session &, const bp_cache_info &), copy_page(from, to)
//     Program(Session &, const bp_graph &, vector<Weight *>, vector<Cache *>), submit(step), wait()
//
// It fills in `sample` too, if Program has sample(std::span<const bp_sampling>).
template <class Session, class Weight, class Cache, class Program>
class Adapter {
public:
    static bp_plugin table() {
        bp_plugin plugin{
            .struct_size = sizeof(bp_plugin),
            .abi_major = BP_ABI_MAJOR,
            .abi_minor = BP_ABI_MINOR,
            .open_session = open_session,
            .close_session = destroy<Session>,
            .create_weight = create_weight,
            .destroy_weight = destroy<Weight>,
            .create_cache = create_cache,
            .destroy_cache = destroy<Cache>,
            .copy_page = copy_page,
            .compile = compile,
            .destroy_program = destroy<Program>,
            .submit = submit,
            .wait = wait,
        };
        if constexpr (requires { &Program::sample; }) {
            plugin.sample = sample;
        }
        return plugin;
    }

private:
    template <class Object, class Handle>
    static Object &as(Handle *handle) {
        return *reinterpret_cast<Object *>(handle);
    }

    template <class Object, class Handle>
    static std::vector<Object *> as_list(Handle *const *handles, uint32_t count) {
        std::vector<Object *> objects(count);
        for (uint32_t i = 0; i < count; ++i) {
            objects[i] = reinterpret_cast<Object *>(handles[i]);
        }
        return objects;
    }

    template <class Object, class Handle, class... Arguments>
    static void create(Handle **handle, Arguments &&...arguments) {
        *handle = reinterpret_cast<Handle *>(new Object(arguments...));
    }

    template <class Object, class Handle>
    static void destroy(Handle *handle) {
        delete reinterpret_cast<Object *>(handle);
    }

    static bp_status open_session(const bp_device *device, const bp_session_options *options,
                                  bp_session **session, bp_error *error) {
        return guarded(error, [&] { create<Session>(session, *device, *options); });
    }

    static bp_status create_weight(bp_session *session, const bp_weight_info *info,
                                   const bp_weight_source *source, bp_weight **weight,
                                   bp_error *error) {
        return guarded(error,
                       [&] { create<Weight>(weight, as<Session>(session), *info, *source); });
    }

    static bp_status create_cache(bp_session *session, const bp_cache_info *info, bp_cache **cache,
                                  bp_error *error) {
        return guarded(error, [&] { create<Cache>(cache, as<Session>(session), *info); });
    }

    static bp_status copy_page(bp_cache *cache, uint32_t from, uint32_t to, bp_error *error) {
        return guarded(error, [&] { as<Cache>(cache).copy_page(from, to); });
    }

    static bp_status compile(bp_session *session, const bp_graph *graph, bp_weight *const *weights,
                             bp_cache *const *caches, bp_program **program, bp_error *error) {
        return guarded(error, [&] {
            create<Program>(program, as<Session>(session), *graph,
                            as_list<Weight>(weights, graph->weights.count),
                            as_list<Cache>(caches, graph->caches.count));
        });
    }

    static bp_status submit(bp_program *program, const bp_step *step, bp_error *error) {
        return guarded(error, [&] { as<Program>(program).submit(*step); });
    }

    static bp_status wait(bp_program *program, bp_error *error) {
        return guarded(error, [&] { as<Program>(program).wait(); });
    }

    // The rows are copied, since those of a later host may be longer.
    static bp_status sample(bp_program *program, const bp_array *rows, bp_error *error) {
        return guarded(error, [&] {
            std::vector<bp_sampling> known(rows->count);
            for (uint32_t i = 0; i < rows->count; ++i) {
                known[i] = *static_cast<const bp_sampling *>(bp_element(rows, i));
            }
            as<Program>(program).sample(std::span<const bp_sampling>(known));
        });
    }
};

// Keeps what the entry point hands out, for a plugin that holds a driver.
//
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
