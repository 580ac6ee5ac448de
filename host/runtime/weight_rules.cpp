#include "weight_rules.hpp"

#include <regex>

#include <fmt/format.h>

#include "log.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// The library compiles a pattern by recursion, which a longer one could take beyond the stack.
constexpr size_t max_pattern_bytes = 4096;

std::regex pattern_of(const WeightRule &rule) {
    if (rule.pattern.size() > max_pattern_bytes) {
        throw std::invalid_argument(fmt::format(
            "-ot: a pattern of {} bytes is above the limit of {}; split it into several",
            rule.pattern.size(), max_pattern_bytes));
    }
    try {
        return std::regex(rule.pattern);
    } catch (const std::regex_error &error) {
        throw std::invalid_argument(
            fmt::format("-ot: '{}' is no regular expression ({}); write one such as 'ffn_.*_exps'",
                        rule.pattern, error.what()));
    }
}

// llama.cpp calls the host's pinned memory CUDA_Host or Vulkan_Host.
uint32_t device_of(const WeightRule &rule, const PlacementTask &task) {
    const std::string name = lower_case(rule.device);
    if (name == "cpu" || name.ends_with("_host")) {
        return task.cpu();
    }
    std::vector<std::string> ids;
    for (const Device &device : task.devices) {
        if (device.id == name) {
            return static_cast<uint32_t>(ids.size());
        }
        ids.push_back(device.id);
    }
    throw std::invalid_argument(
        fmt::format("-ot: the model does not run on '{}'; choose from CPU, {}", rule.device,
                    fmt::join(ids, ", ")));
}

} // namespace

std::vector<uint32_t> apply_weight_rules(const PlacementTask &task) {
    const std::vector<std::string> &names = task.model.graph.weight_names;
    std::vector<uint32_t> devices(names.size(), BP_NONE);
    for (const WeightRule &rule : task.options.weight_rules) {
        const std::regex pattern = pattern_of(rule);
        const uint32_t device = device_of(rule, task);
        bool has_matched = false;
        for (size_t i = 0; i < names.size(); ++i) {
            if (std::regex_search(names[i], pattern)) {
                has_matched = true;
                devices[i] = devices[i] == BP_NONE ? device : devices[i];
            }
        }
        if (!has_matched) {
            log_warning(fmt::format("-ot: no weight has a name that '{}' matches; `inspect` lists "
                                    "the names",
                                    rule.pattern));
        }
    }
    return devices;
}

} // namespace backplane
