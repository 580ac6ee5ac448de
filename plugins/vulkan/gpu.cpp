#include "gpu.hpp"

namespace backplane::vulkan {
namespace {

struct MemoryWish {
    VkMemoryPropertyFlags needed;
    VkMemoryPropertyFlags preferred;
};

MemoryWish wish_for(Buffer::Place place) {
    constexpr VkMemoryPropertyFlags kMapped =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    switch (place) {
    case Buffer::Place::kDevice:
        return {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0};
    case Buffer::Place::kShared:
        return {kMapped, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
    case Buffer::Place::kUpload:
        return {kMapped, 0};
    default:
        return {kMapped, VK_MEMORY_PROPERTY_HOST_CACHED_BIT};
    }
}

// Drivers list the better types first.
uint32_t find_memory_type(const VkPhysicalDeviceMemoryProperties &memory, uint32_t allowed,
                          MemoryWish wish) {
    for (const VkMemoryPropertyFlags flags : {wish.needed | wish.preferred, wish.needed}) {
        for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
            if ((allowed >> i & 1) && (memory.memoryTypes[i].propertyFlags & flags) == flags) {
                return i;
            }
        }
    }
    throw plugin::Failure(BP_FAILED, "the driver offers no suitable type of memory");
}

} // namespace

Gpu::Gpu(const Hardware &hardware) : hardware_(hardware) {
    const float priority = 1;
    const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                        .queueFamilyIndex = hardware.queue_family,
                                        .queueCount = 1,
                                        .pQueuePriorities = &priority};
    VkPhysicalDeviceVulkan12Features core{.sType =
                                              VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                          .bufferDeviceAddress = VK_TRUE};
    VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                            .pNext = &core,
                            .queueCreateInfoCount = 1,
                            .pQueueCreateInfos = &queue};
    std::vector<const char *> extensions;
    if (constexpr const char *kSubset = "VK_KHR_portability_subset"; hardware.has(kSubset)) {
        extensions.push_back(kSubset);
    }

    VkPhysicalDeviceShaderIntegerDotProductFeatures dot{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES,
        .shaderIntegerDotProduct = VK_TRUE};
    if (hardware.path >= Path::kIntegerDot) {
        extensions.push_back(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
        chain(info, dot);
    }
#ifdef BP_VULKAN_MATRICES
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
        .cooperativeMatrix = VK_TRUE};
    VkPhysicalDeviceSubgroupSizeControlFeatures subgroups{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES,
        .subgroupSizeControl = VK_TRUE,
        .computeFullSubgroups = VK_TRUE};
    if (hardware.path == Path::kMatrix) {
        extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
        extensions.push_back(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
        core.shaderFloat16 = core.vulkanMemoryModel = VK_TRUE;
        chain(info, matrices);
        chain(info, subgroups);
    }
#endif
    info.enabledExtensionCount = static_cast<uint32_t>(extensions.size());
    info.ppEnabledExtensionNames = extensions.data();
    check(vkCreateDevice(hardware.handle, &info, nullptr, &device_), "open the GPU");
    volkLoadDeviceTable(&api_, device_);
    api_.vkGetDeviceQueue(device_, hardware.queue_family, 0, &queue_);
}

Gpu::~Gpu() {
    api_.vkDestroyDevice(device_, nullptr);
}

void Gpu::submit(VkCommandBuffer commands, VkFence fence) {
    const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands};
    const std::lock_guard lock(queue_mutex_);
    check(api_.vkQueueSubmit(queue_, 1, &info, fence), "submit work");
}

void Gpu::drain() noexcept {
    const std::lock_guard lock(queue_mutex_);
    api_.vkQueueWaitIdle(queue_);
}

Buffer::Buffer(const Gpu &gpu, size_t bytes, Place place) : size_(bytes) {
    const VolkDeviceTable &api = gpu.api();
    const bool is_addressed = place == Place::kDevice || place == Place::kShared;
    VkBufferUsageFlags usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    if (is_addressed) {
        usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    }
    const std::string action = "allocate " + std::to_string((bytes >> 20) + 1) + " MiB";
    buffer_ =
        gpu.make(api.vkCreateBuffer, api.vkDestroyBuffer,
                 VkBufferCreateInfo{
                     .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = usage},
                 action.c_str());

    VkMemoryRequirements needs{};
    api.vkGetBufferMemoryRequirements(gpu.device(), handle(), &needs);
    const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                          .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    memory_ = gpu.make(
        api.vkAllocateMemory, api.vkFreeMemory,
        VkMemoryAllocateInfo{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                             .pNext = is_addressed ? &flags : nullptr,
                             .allocationSize = needs.size,
                             .memoryTypeIndex = find_memory_type(
                                 gpu.hardware().memory, needs.memoryTypeBits, wish_for(place))},
        action.c_str());
    check(api.vkBindBufferMemory(gpu.device(), handle(), memory_.get(), 0), action.c_str());

    if (is_addressed) {
        const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                             .buffer = handle()};
        address_ = api.vkGetBufferDeviceAddress(gpu.device(), &info);
    }
    if (place != Place::kDevice) {
        void *mapping = nullptr;
        check(api.vkMapMemory(gpu.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapping),
              "map memory");
        mapping_ = static_cast<std::byte *>(mapping);
    }
}

} // namespace backplane::vulkan
