// One variant as the host sees it: a plugin with one device, or a refusal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "session.hpp"

namespace backplane::cpu {

struct Variant {
    const char *name;
    std::string_view features; // that its kernels were compiled with, separated by spaces
    int32_t rank;
    const Kernels *kernels;
    const SamplingKernels *sampling;
    bool needs_tile_state = false;
};

class Registration {
public:
    explicit Registration(const Variant &variant);
    Registration(const Registration &) = delete;
    Registration &operator=(const Registration &) = delete;

    // Null, with an explanation to the host, where the variant cannot run.
    const bp_plugin *offer(const bp_host &host) const;

private:
    void describe_device(const Variant &variant);

    std::string refusal_;
    const char *hint_ = nullptr;

    std::string description_;
    std::vector<std::pair<const char *, std::string>> facts_;
    std::vector<bp_property> properties_;
    DeviceContext context_{};
    bp_device device_{};
    const bp_device *devices_[1] = {&device_};
    bp_plugin plugin_{};
};

} // namespace backplane::cpu
