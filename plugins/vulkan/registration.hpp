// The instance, and its usable devices as the host sees them.
#pragma once

#include <list>

#include "session.hpp"

namespace backplane::vulkan {

// Why there is no Vulkan here. It is the usual state of a machine without a GPU.
class Unavailable : public std::runtime_error {
public:
    Unavailable(const std::string &reason, const char *advice)
        : std::runtime_error(reason), hint(advice) {}

    const char *hint;
};

class Registration {
public:
    Registration(const bp_host &host, void (*shutdown)());
    Registration(const Registration &) = delete;
    Registration &operator=(const Registration &) = delete;

    const bp_plugin *plugin() const { return &plugin_; }

private:
    struct DestroyInstance {
        void operator()(VkInstance instance) const { vkDestroyInstance(instance, nullptr); }
    };

    struct Offer {
        Offer(Hardware hardware, const Settings &settings);

        Card card;
        std::string driver_version;
        std::vector<std::pair<const char *, std::string>> facts;
        std::vector<bp_property> properties;
        bp_device device{};
    };

    Settings settings_;
    std::unique_ptr<std::remove_pointer_t<VkInstance>, DestroyInstance> instance_;
    std::list<Offer> offers_;
    std::vector<const bp_device *> devices_;
    bp_plugin plugin_{};
};

} // namespace backplane::vulkan
