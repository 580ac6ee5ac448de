// The plugin as the host sees it: a driver, and a device for each card that works.
#pragma once

#include <list>

#include "card.hpp"
#include "device_query.hpp"

namespace backplane::cuda {

class Registration {
public:
    // Warns of each card that is left out, and throws Unavailable if none remains.
    Registration(const bp_host &host, void (*shutdown)());
    Registration(const Registration &) = delete;
    Registration &operator=(const Registration &) = delete;

    const bp_plugin *plugin() const { return &plugin_; }

private:
    // A card, and all that its bp_device points to.
    struct Offer {
        Offer(const Driver &driver, int ordinal, const CardSettings &settings,
              const std::string &runtime_choice);

        DeviceQuery query;
        Card card;
        std::string name;
        std::string driver_version;
        std::string pci_address;
        Facts facts;
        std::vector<bp_property> properties;
        bp_device device{};
    };

    // Returns what is wrong with those that cannot be used.
    std::vector<Diagnosis> open_cards();

    // Before the driver: a bad value is reported without opening one.
    CardSettings settings_;
    std::string runtime_choice_;
    Driver driver_;
    std::list<Offer> offers_;
    std::vector<const bp_device *> devices_;
    bp_plugin plugin_{};
};

} // namespace backplane::cuda
