#include "device_listing.hpp"

#include "plugin_names.hpp"

namespace backplane {
namespace {

Json to_json(const Device &device) {
    Json properties = Json::object();
    for (const auto &[key, value] : properties_of(device)) {
        properties[key] = value;
    }
    return {{"id", device.id},
            {"plugin", device.plugin_name},
            {"kind", kind_name(device.info.kind)},
            {"description", device.info.description},
            {"memory_total", device.info.memory_total},
            {"memory_free", device.info.memory_free},
            {"default", device.is_default},
            {"same_as", device.same_as.empty() ? Json() : Json(device.same_as)},
            {"hidden", device.is_hidden},
            {"rank", device.info.rank},
            {"properties", properties}};
}

} // namespace

Json device_listing(const Registry &registry) {
    Json listing = {{"devices", Json::array()},
                    {"unused_cards", Json::array()},
                    {"plugins", Json::array()},
                    {"directories", Json::array()}};
    for (const Device &device : registry.devices()) {
        listing["devices"].push_back(to_json(device));
    }
    for (const UnusedCard &card : unused_cards(registry)) {
        listing["unused_cards"].push_back(
            {{"address", card.address},
             {"description", card.description},
             {"kernel_driver", card.kernel_driver.empty() ? Json() : Json(card.kernel_driver)},
             {"reason", card.reason},
             {"hint", card.hint}});
    }
    for (const auto &plugin : registry.plugins()) {
        listing["plugins"].push_back({{"name", plugin->name()},
                                      {"path", plugin->path().string()},
                                      {"status", status_name(plugin->verdict().status)},
                                      {"reason", plugin->verdict().reason},
                                      {"hint", plugin->verdict().hint}});
    }
    for (const std::filesystem::path &directory : registry.directories()) {
        listing["directories"].push_back(directory.string());
    }
    return listing;
}

} // namespace backplane
