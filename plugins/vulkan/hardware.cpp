#include "hardware.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <fstream>
#include <span>

namespace backplane::vulkan {
namespace {

template <class Part>
Part properties_of(VkPhysicalDevice physical, VkStructureType type) {
    Part part{.sType = type};
    VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                    .pNext = &part};
    vkGetPhysicalDeviceProperties2(physical, &all);
    return part;
}

template <class Part>
Part features_of(VkPhysicalDevice physical, VkStructureType type) {
    Part part{.sType = type};
    VkPhysicalDeviceFeatures2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                  .pNext = &part};
    vkGetPhysicalDeviceFeatures2(physical, &all);
    return part;
}

VkPhysicalDeviceVulkan12Features core_features(VkPhysicalDevice physical) {
    return features_of<VkPhysicalDeviceVulkan12Features>(
        physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
}

std::string pci_address_of(VkPhysicalDevice physical) {
    const auto bus = properties_of<VkPhysicalDevicePCIBusInfoPropertiesEXT>(
        physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT);
    char text[40];
    (void)std::snprintf(text, sizeof text, "%04x:%02x:%02x.%x", bus.pciDomain, bus.pciBus,
                        bus.pciDevice, bus.pciFunction);
    return text;
}

VkPhysicalDeviceMemoryProperties memory_of(VkPhysicalDevice physical, void *more = nullptr) {
    VkPhysicalDeviceMemoryProperties2 all{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = more};
    vkGetPhysicalDeviceMemoryProperties2(physical, &all);
    return all.memoryProperties;
}

uint32_t find_main_heap(const VkPhysicalDeviceMemoryProperties &memory) {
    const std::span heaps(memory.memoryHeaps, memory.memoryHeapCount);
    const auto own_bytes = [](const VkMemoryHeap &heap) {
        return heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT ? heap.size : 0;
    };
    return static_cast<uint32_t>(std::ranges::max_element(heaps, {}, own_bytes) - heaps.begin());
}

bool find_queue(Hardware &hardware) {
    const auto families = enumerate<VkQueueFamilyProperties>([&](uint32_t *count, auto *list) {
        vkGetPhysicalDeviceQueueFamilyProperties(hardware.handle, count, list);
    });
    // One without graphics, where there is one, does not hold up the desktop.
    std::optional<uint32_t> found;
    for (uint32_t i = 0; i < families.size(); ++i) {
        const VkQueueFlags flags = families[i].queueFlags;
        if ((flags & VK_QUEUE_COMPUTE_BIT) && (!found || !(flags & VK_QUEUE_GRAPHICS_BIT))) {
            found = i;
        }
    }
    hardware.queue_family = found.value_or(0);
    const auto only_copies = std::ranges::find_if(families, [](const auto &family) {
        return (family.queueFlags & ~VkQueueFlags{VK_QUEUE_SPARSE_BINDING_BIT}) ==
               VK_QUEUE_TRANSFER_BIT;
    });
    hardware.transfer_family = only_copies != families.end()
                                   ? static_cast<uint32_t>(only_copies - families.begin())
                                   : hardware.queue_family;
    hardware.timestamp_bits = found ? families[*found].timestampValidBits : 0;
    return found.has_value();
}

// What the shaders for them need: subgroups of 32 that vote and shuffle, and 16x16x16 products of
// f16 with f32 sums. They also need the Vulkan memory model, and once that is enabled, the atomics
// of the other shaders need its device scope.
bool has_matrix_units(VkInstance instance, const Hardware &hardware) {
    const VkPhysicalDevice physical = hardware.handle;
    if (!hardware.has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) ||
        !hardware.has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
        return false;
    }
    const auto sizes = properties_of<VkPhysicalDeviceSubgroupSizeControlProperties>(
        physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
    const auto control = features_of<VkPhysicalDeviceSubgroupSizeControlFeatures>(
        physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES);
    const auto list_shapes =
        reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
            vkGetInstanceProcAddr(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
    const auto core = core_features(physical);
    constexpr uint32_t kSharedBytes = 37 << 10;
    constexpr VkFlags kOperations = VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if (!list_shapes ||
        (hardware.identity.subgroupSupportedOperations & kOperations) != kOperations ||
        !core.shaderFloat16 || !core.vulkanMemoryModel || !core.vulkanMemoryModelDeviceScope ||
        !control.subgroupSizeControl || !control.computeFullSubgroups ||
        sizes.minSubgroupSize > 32 || sizes.maxSubgroupSize < 32 ||
        !(sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) ||
        hardware.properties.limits.maxComputeSharedMemorySize < kSharedBytes) {
        return false;
    }
    const auto shapes = enumerate<VkCooperativeMatrixPropertiesKHR>(
        [&](uint32_t *count, auto *list) { list_shapes(physical, count, list); },
        {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
    return std::ranges::any_of(shapes, [](const VkCooperativeMatrixPropertiesKHR &shape) {
        return shape.MSize == 16 && shape.NSize == 16 && shape.KSize == 16 &&
               shape.scope == VK_SCOPE_SUBGROUP_KHR &&
               shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape.BType == shape.AType &&
               shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shape.ResultType == shape.CType;
    });
}

void choose_path(VkInstance instance, Hardware &hardware, const Settings &settings) {
    if (!hardware.has(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) {
        return;
    }
    const auto dot = properties_of<VkPhysicalDeviceShaderIntegerDotProductProperties>(
        hardware.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES);
    const bool has_mixed = dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated;
    const bool has_signed = dot.integerDotProduct4x8BitPackedSignedAccelerated;
    hardware.uses_signed_dot = settings.signed_dot.value_or(has_signed && !has_mixed);

    // Some drivers offer cooperative matrices on hardware without matrix units, where they are
    // slow. Such hardware does not accelerate mixed dot products either, so those vouch for both.
    if (settings.path_is_chosen || has_mixed) {
        hardware.path =
            std::min(settings.path,
                     has_matrix_units(instance, hardware) ? Path::kMatrix : Path::kIntegerDot);
    } else if (has_signed) {
        hardware.path = Path::kIntegerDot;
    }
}

} // namespace

Hardware::Hardware(VkInstance instance, VkPhysicalDevice physical, const Settings &settings)
    : handle(physical),
      extensions(enumerate<VkExtensionProperties>([&](uint32_t *count, auto *list) {
          vkEnumerateDeviceExtensionProperties(physical, nullptr, count, list);
      })) {
    vkGetPhysicalDeviceProperties(physical, &properties);
    if (properties.apiVersion < VK_API_VERSION_1_2) {
        shortcoming = "its driver offers Vulkan 1." +
                      std::to_string(VK_API_VERSION_MINOR(properties.apiVersion)) +
                      ", and 1.2 is needed";
    } else if (!core_features(physical).bufferDeviceAddress) {
        shortcoming = "its driver lacks bufferDeviceAddress";
    } else if (!find_queue(*this)) {
        shortcoming = "it has no compute queue";
    } else {
        identity = properties_of<VkPhysicalDeviceVulkan11Properties>(
            physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
        driver = properties_of<VkPhysicalDeviceVulkan12Properties>(
            physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
        pci_address = has(VK_EXT_PCI_BUS_INFO_EXTENSION_NAME) ? pci_address_of(physical) : "";
        imports_pages =
            has(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME) &&
            properties_of<VkPhysicalDeviceExternalMemoryHostPropertiesEXT>(
                physical, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT)
                    .minImportedHostPointerAlignment <= kPageBytes;
        memory = memory_of(physical);
        main_heap = find_main_heap(memory);
        choose_path(instance, *this, settings);
    }
}

std::optional<uint64_t> Hardware::free_memory() const {
    if (!has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) {
        return std::nullopt;
    }
    VkPhysicalDeviceMemoryBudgetPropertiesEXT heaps{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    memory_of(handle, &heaps);
    const uint64_t budget = heaps.heapBudget[main_heap];
    return budget - std::min(budget, heaps.heapUsage[main_heap]);
}

// Vulkan does not tell this memory from the host's. Linux's driver does; elsewhere the files are
// missing, and the result is 0.
uint64_t Hardware::free_dedicated_memory() const {
    const auto read = [&](const char *name) {
        uint64_t bytes = 0;
        std::ifstream("/sys/bus/pci/devices/" + pci_address + "/mem_info_vram_" + name) >> bytes;
        return bytes;
    };
    const uint64_t total = read("total");
    return total - std::min(total, read("used"));
}

uint32_t Hardware::widest_workgroup(uint32_t shared_bytes, uint32_t common_bytes) const {
    const VkPhysicalDeviceLimits &limits = properties.limits;
    return std::bit_floor(
        std::min({1024U, limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0],
                  (limits.maxComputeSharedMemorySize - common_bytes) / shared_bytes}));
}

} // namespace backplane::vulkan
