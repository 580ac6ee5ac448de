// These classes own the objects of the plugin ABI. All can be moved, and none copied.
//
// The ABI fixes the order of destruction: programs, then weights and caches, then their session.
// Members that are declared as session, weights, caches, programs get that right.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "backplane/offload.h"
#include "backplane/profile.h"
#include "device.hpp"
#include "turn_lock.hpp"

namespace backplane {

// A call into a plugin failed. what() names the device and what it was asked to do.
class DeviceError : public std::runtime_error {
public:
    DeviceError(bp_status status, const Device &device, const std::string &message);

    bp_status status() const { return status_; }
    const std::string &device_id() const { return device_id_; }

private:
    bp_status status_;
    std::string device_id_;
};

// Returns what a session would take for these graphs, or nothing if the plugin does not say.
std::optional<bp_memory_estimate> estimate_memory(const Device &device,
                                                  std::span<const bp_graph> graphs);

bool can_stream(const Device &device);
bool can_stream_experts(const Device &device);
bool can_cache_experts(const Device &device);

// The ABI lets no two calls on one session overlap, so each waits for its turn at the session's
// lock.
template <typename Object>
struct Destroyer {
    void (*destroy)(Object *);
    std::shared_ptr<TurnLock> turns;

    void operator()(Object *object) const {
        const std::lock_guard turn(*turns);
        destroy(object);
    }
};

template <typename Object>
using PluginObject = std::unique_ptr<Object, Destroyer<Object>>;

class Session {
public:
    // With 0 threads, the plugin chooses.
    explicit Session(Device device, uint32_t thread_count = 0);

    const Device &device() const { return device_; }
    bp_session *handle() const { return handle_.get(); }

    // Starts these fills, and completes those of the call before. See bp_offload.
    void fill_slots(std::span<const bp_slot_fill> fills) const;

    // Threads that share the session hold this from a step's submit to its sample, since no other
    // call may come between those.
    const std::shared_ptr<TurnLock> &turns() const { return handle_.get_deleter().turns; }

private:
    Device device_;
    PluginObject<bp_session> handle_;
};

struct WeightSource {
    std::string name;
    std::function<void(uint64_t offset, std::span<std::byte> destination)> read; // may throw
    const std::byte *mapping = nullptr;
};

class Weight {
public:
    // The plugin may use `source` for as long as the weight lives.
    Weight(const Session &session, const bp_weight_info &info, WeightSource source);

    // Makes slots for `count` of some experts, on a device for which can_cache_experts holds.
    Weight(const Session &session, const Weight &experts, uint32_t count);

    // Offers this streamed weight the lender's copy, and returns whether it took that. The lender
    // must then outlive it.
    bool borrow(const Device &device, const Weight &lender, const Device &lenders_device);

    bp_weight *handle() const { return state_->handle.get(); }

private:
    // This is on the heap, since the plugin holds the address of the source.
    struct State {
        WeightSource source;
        PluginObject<bp_weight> handle;
    };
    std::unique_ptr<State> state_;
};

class Cache {
public:
    Cache(const Session &session, const bp_cache_info &info);

    bp_cache *handle() const { return handle_.get(); }

    // Takes effect after the steps submitted before it.
    void copy_page(uint32_t from, uint32_t to);

private:
    Device device_;
    PluginObject<bp_cache> handle_;
};

class Program {
public:
    // `weights` and `caches` run parallel to the graph's tables; those of no node may be null.
    Program(const Session &session, const bp_graph &graph, std::span<bp_weight *const> weights,
            std::span<bp_cache *const> caches);

    // At most two steps may be submitted and not yet waited for.
    void submit(const bp_step &step);

    // Follows each submit of a graph with BP_OP_SAMPLE, and has an element for each selected row.
    // Only the wait for an earlier step may come between the two.
    void sample(std::span<const bp_sampling> rows);

    // Returns once the oldest step has delivered its outputs.
    void wait();

    // Has later steps timed, and says whether the plugin can do that.
    bool start_profile();

    // Returns the spans of the step that was last waited for, or none if it was not timed.
    std::vector<bp_span> spans() const;

private:
    Device device_;
    PluginObject<bp_program> handle_;
    const bp_profiling *profiling_ = nullptr;
};

} // namespace backplane
