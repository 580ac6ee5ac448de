#include "registration.hpp"

#include <algorithm>
#include <cstdio>

#include "backplane/extensions.hpp"
#include "program.hpp"
#include "system.hpp"

namespace backplane::vulkan {
namespace {

constexpr const char *kUpdateDriver = "update its driver, if there is a newer one";

VkInstance create_instance() {
    if (!open_loader()) {
        throw Unavailable(kAdvice.no_loader, kAdvice.install_loader);
    }
    if (volkGetInstanceVersion() < VK_API_VERSION_1_2) {
        throw Unavailable("the Vulkan loader is older than 1.2", "update it");
    }
    const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                        .pEngineName = "Backplane",
                                        .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                              .pApplicationInfo = &application};

    // Drivers such as MoltenVK stay hidden without this.
    const char *portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
    const auto extensions = enumerate<VkExtensionProperties>([](uint32_t *count, auto *list) {
        vkEnumerateInstanceExtensionProperties(nullptr, count, list);
    });
    if (has_extension(extensions, portability)) {
        info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
        info.enabledExtensionCount = 1;
        info.ppEnabledExtensionNames = &portability;
    }

    VkInstance instance = VK_NULL_HANDLE;
    const VkResult result = vkCreateInstance(&info, nullptr, &instance);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
        throw Unavailable("there is no Vulkan driver", kAdvice.install_driver);
    }
    check(result, "start Vulkan");
    volkLoadInstanceOnly(instance);
    return instance;
}

std::vector<VkPhysicalDevice> find_devices(VkInstance instance) {
    const auto found = enumerate<VkPhysicalDevice>([&](uint32_t *count, auto *list) {
        const VkResult result = vkEnumeratePhysicalDevices(instance, count, list);
        if (result == VK_ERROR_INITIALIZATION_FAILED) { // from drivers without their hardware
            *count = 0;
        } else if (result != VK_INCOMPLETE) {
            check(result, "list the GPUs");
        }
    });
    if (found.empty()) {
        throw Unavailable("no Vulkan driver found its hardware", kAdvice.reach_hardware);
    }
    return found;
}

std::string hexadecimal(uint32_t id) {
    char text[16];
    (void)std::snprintf(text, sizeof text, "0x%04x", id);
    return text;
}

uint32_t kind_of(const Hardware &hardware) {
    switch (hardware.properties.deviceType) {
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU:
        return BP_KIND_INTEGRATED;
    case VK_PHYSICAL_DEVICE_TYPE_CPU:
        return BP_KIND_SOFTWARE;
    default:
        return BP_KIND_GPU;
    }
}

// Where two drivers serve one card, a native one goes before a translation to another API.
int32_t rank_of(const Hardware &hardware) {
    const VkDriverId id = hardware.driver.driverID;
    const bool translates = id == VK_DRIVER_ID_MESA_DOZEN || id == VK_DRIVER_ID_MOLTENVK ||
                            id == VK_DRIVER_ID_MESA_VENUS;
    return (translates ? 50 : 100) + static_cast<int32_t>(hardware.path);
}

// The loader's order depends on its version and on the desktop, and vulkan0 should be the best.
bool goes_before(const bp_device *a, const bp_device *b) {
    const auto key = [](const bp_device *device) {
        return std::tuple(device->kind == BP_KIND_SOFTWARE, device->kind == BP_KIND_INTEGRATED,
                          -device->rank);
    };
    return key(a) < key(b);
}

void query_memory(const bp_device &device, bp_memory_status &status) {
    const Hardware &hardware = static_cast<const Card *>(device.context)->hardware;
    const std::optional<uint64_t> free = hardware.free_memory();
    if (!free) {
        throw plugin::Failure(BP_UNSUPPORTED, "the driver lacks VK_EXT_memory_budget");
    }
    status.available = *free;
    status.dedicated = hardware.free_dedicated_memory();
}

} // namespace

Registration::Offer::Offer(Hardware found, const Settings &settings)
    : card(std::move(found), settings) {
    const Hardware &hardware = card.hardware;
    const VkPhysicalDeviceLimits &limits = hardware.properties.limits;
    const uint32_t api = hardware.properties.apiVersion;
    driver_version = std::string(hardware.driver.driverName) + " " + hardware.driver.driverInfo;
    facts = {
        {"vulkan", std::to_string(VK_API_VERSION_MAJOR(api)) + "." +
                       std::to_string(VK_API_VERSION_MINOR(api))},
        {"vendor_id", hexadecimal(hardware.properties.vendorID)},
        {"device_id", hexadecimal(hardware.properties.deviceID)},
        {"path", path_name(hardware.path)},
        {"subgroup_size", std::to_string(hardware.identity.subgroupSize)},
        {"shared_memory_per_workgroup", std::to_string(limits.maxComputeSharedMemorySize)},
        {"max_workgroup_invocations", std::to_string(limits.maxComputeWorkGroupInvocations)},
        {"max_allocation", std::to_string(hardware.identity.maxMemoryAllocationSize)},
    };
    if (hardware.path != Path::kPortable) {
        facts.emplace_back("dot_product", hardware.uses_signed_dot ? "signed" : "mixed");
    }
    for (const auto &[key, value] : facts) {
        properties.push_back({key, value.c_str()});
    }
    device = {.struct_size = sizeof(bp_device),
              .kind = kind_of(hardware),
              .family = "vulkan",
              .description = hardware.properties.deviceName,
              .driver_version = driver_version.c_str(),
              .pci_address = hardware.pci_address.empty() ? nullptr : hardware.pci_address.c_str(),
              .rank = rank_of(hardware),
              .memory_total = hardware.memory_total(),
              .memory_free = hardware.free_memory().value_or(hardware.memory_total()),
              .properties = {properties.data(), static_cast<uint32_t>(properties.size()),
                             sizeof(bp_property)},
              .context = &card,
              .max_step_tokens = kMostWorkgroups};
    std::ranges::copy(hardware.identity.deviceUUID, device.uuid);
}

Registration::Registration(const bp_host &host, void (*shutdown)())
    : settings_(host), instance_(create_instance()) {
    std::string shortcomings;
    for (VkPhysicalDevice physical : find_devices(instance_.get())) {
        Hardware hardware(instance_.get(), physical, settings_);
        if (hardware.shortcoming) {
            const std::string text = std::string(hardware.properties.deviceName) +
                                     " is left out: " + *hardware.shortcoming;
            host.log(&host, BP_LOG_WARNING, (text + "; " + kUpdateDriver).c_str());
            shortcomings += (shortcomings.empty() ? "" : "; ") + text;
        } else {
            devices_.push_back(&offers_.emplace_back(std::move(hardware), settings_).device);
        }
    }
    if (devices_.empty()) {
        host.explain(&host, shortcomings.c_str(), kUpdateDriver);
    }
    std::ranges::stable_sort(devices_, goes_before);

    plugin_ = plugin::Adapter<Session, Weight, Cache, Program>::table();
    plugin_.name = "vulkan";
    plugin_.version = BP_PLUGIN_VERSION;
    plugin_.device_count = static_cast<uint32_t>(devices_.size());
    plugin_.devices = devices_.data();
    plugin_.supports = supports;
    plugin_.estimate = estimate;
    plugin_.extension = plugin::find_offload_extension<Session, Weight, Program, query_memory>;
    plugin_.shutdown = shutdown;
}

} // namespace backplane::vulkan
