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
        return {0, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
    case Buffer::Place::kShared:
        return {kMapped, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
    case Buffer::Place::kUpload:
        return {kMapped, 0};
    default:
        return {kMapped, VK_MEMORY_PROPERTY_HOST_CACHED_BIT};
    }
}

// Returns the types that will do, the best first. Drivers list them in that order too.
std::vector<uint32_t> find_memory_types(const VkPhysicalDeviceMemoryProperties &memory,
                                        uint32_t allowed, MemoryWish wish) {
    // A type with any other property needs a feature that we do not enable.
    constexpr VkMemoryPropertyFlags kOrdinary =
        VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
        VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    std::vector<uint32_t> types;
    for (uint32_t i = 0; i < memory.memoryTypeCount; ++i) {
        const VkMemoryPropertyFlags flags = memory.memoryTypes[i].propertyFlags;
        if ((allowed >> i & 1) && (flags & wish.needed) == wish.needed && !(flags & ~kOrdinary)) {
            types.push_back(i);
        }
    }
    if (types.empty()) {
        throw plugin::Failure(BP_FAILED, "the driver offers no suitable type of memory");
    }
    std::ranges::stable_partition(types, [&](uint32_t type) {
        return (memory.memoryTypes[type].propertyFlags & wish.preferred) == wish.preferred;
    });
    return types;
}

} // namespace

Gpu::Gpu(const Hardware &hardware, const bp_host &host) : hardware_(hardware), host_(host) {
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
        core.shaderFloat16 = core.vulkanMemoryModel = core.vulkanMemoryModelDeviceScope = VK_TRUE;
        chain(info, matrices);
        chain(info, subgroups);
    }
    info.enabledExtensionCount = static_cast<uint32_t>(extensions.size());
    info.ppEnabledExtensionNames = extensions.data();
    check(vkCreateDevice(hardware.handle, &info, nullptr, &device_), "open the GPU");
    volkLoadDeviceTable(&api_, device_);
    api_.vkGetDeviceQueue(device_, hardware.queue_family, 0, &queue_);
}

Gpu::~Gpu() {
    api_.vkDestroyDevice(device_, nullptr);
}

Owned<VkDeviceMemory> Gpu::allocate(VkMemoryAllocateInfo info, std::span<const uint32_t> types,
                                    const char *action) const {
    VkDeviceMemory memory = VK_NULL_HANDLE;
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (size_t i = 0; i < types.size() && is_out_of_memory(result); ++i) {
        info.memoryTypeIndex = types[i];
        result = api_.vkAllocateMemory(device_, &info, nullptr, &memory);
    }
    check(result, action);

    const auto is_local = [&](uint32_t type) {
        return hardware_.memory.memoryTypes[type].propertyFlags &
               VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    };
    if (is_local(types.front()) && !is_local(info.memoryTypeIndex) && !hardware_.shares_memory() &&
        !has_spilled_.exchange(true)) {
        host_.log(&host_, BP_LOG_WARNING,
                  "the GPU's memory is full, so it uses the host's, which is slower; close other "
                  "programs, or use a smaller -c or -ngl");
    }
    return {memory, {device_, api_.vkFreeMemory}};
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
    memory_ = gpu.allocate(
        {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
         .pNext = is_addressed ? &flags : nullptr,
         .allocationSize = needs.size},
        find_memory_types(gpu.hardware().memory, needs.memoryTypeBits, wish_for(place)),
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
