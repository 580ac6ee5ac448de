// What computes an engine's steps: the devices of this process, or a chain of processes.
#pragma once

#include <string>
#include <vector>

#include "graph.hpp"

namespace backplane {

class Profile;

struct Capacity {
    uint32_t context = 0;
    GraphLimits limits;
    std::vector<uint32_t> page_counts; // by page group

    // How many steps can be worked on at the same time.
    uint32_t stages = 1;

    // Whether a token may be BP_PREVIOUS_CHOICE, and that pays.
    bool can_run_ahead = false;
};

class Executor {
public:
    Executor() = default;
    Executor(const Executor &) = delete;
    Executor &operator=(const Executor &) = delete;
    virtual ~Executor() = default;

    virtual Capacity capacity() const = 0;

    // Steps end in their order. Two may be in flight, or one for each stage if that is more.
    virtual void submit(const bp_step &step) = 0;
    virtual void wait() = 0;

    // In every cache of a page group, after the steps submitted so far.
    virtual void copy_page(uint32_t group, uint32_t from, uint32_t to) = 0;

    // The ids of the devices that run any node.
    virtual std::vector<std::string> device_ids() const = 0;

    // One line with the devices and their layers.
    virtual std::string summary() const = 0;

    // Tells `profile` of all later steps. None may be in flight.
    virtual void start_profile(Profile &profile) = 0;
};

} // namespace backplane
