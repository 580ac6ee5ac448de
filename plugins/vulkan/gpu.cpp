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
    case Buffer::Place::kRefilled:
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
    VkDeviceQueueCreateInfo queues[] = {queue, queue};
    queues[1].queueFamilyIndex = hardware.transfer_family;
    VkPhysicalDeviceVulkan12Features core{.sType =
                                              VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                          .timelineSemaphore = VK_TRUE,
                                          .bufferDeviceAddress = VK_TRUE};
    VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                            .pNext = &core,
                            .queueCreateInfoCount =
                                hardware.transfer_family != hardware.queue_family ? 2U : 1U,
                            .pQueueCreateInfos = queues};
    std::vector<const char *> extensions;
    if (constexpr const char *kSubset = "VK_KHR_portability_subset"; hardware.has(kSubset)) {
        extensions.push_back(kSubset);
    }
    if (hardware.imports_pages) {
        extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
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
    api_.vkGetDeviceQueue(device_, hardware.transfer_family, 0, &transfer_queue_);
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

void Gpu::submit_to(VkQueue queue, VkCommandBuffer commands, VkFence fence, Timeline awaited,
                    Timeline signalled) {
    const uint32_t waits = awaited.semaphore != VK_NULL_HANDLE ? 1 : 0;
    const uint32_t signals = signalled.semaphore != VK_NULL_HANDLE ? 1 : 0;
    const VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    const VkTimelineSemaphoreSubmitInfo values{.sType =
                                                   VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                               .waitSemaphoreValueCount = waits,
                                               .pWaitSemaphoreValues = &awaited.value,
                                               .signalSemaphoreValueCount = signals,
                                               .pSignalSemaphoreValues = &signalled.value};
    const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .pNext = waits + signals != 0 ? &values : nullptr,
                            .waitSemaphoreCount = waits,
                            .pWaitSemaphores = &awaited.semaphore,
                            .pWaitDstStageMask = &stages,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands,
                            .signalSemaphoreCount = signals,
                            .pSignalSemaphores = &signalled.semaphore};
    const std::lock_guard lock(queue_mutex_);
    check(api_.vkQueueSubmit(queue, 1, &info, fence), "submit work");
}

void Gpu::drain() noexcept {
    const std::lock_guard lock(queue_mutex_);
    api_.vkQueueWaitIdle(transfer_queue_);
    api_.vkQueueWaitIdle(queue_);
}

Buffer::Buffer(const Gpu &gpu, size_t bytes, Place place) : size_(bytes) {
    const VolkDeviceTable &api = gpu.api();
    const bool is_addressed = place != Place::kUpload && place != Place::kDownload;
    VkBufferUsageFlags usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    if (is_addressed) {
        usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
    }
    const std::string action = "allocate " + std::to_string((bytes >> 20) + 1) + " MiB";
    VkBufferCreateInfo buffer{
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = usage};
    const uint32_t families[] = {gpu.hardware().queue_family, gpu.hardware().transfer_family};
    if (place == Place::kRefilled && families[0] != families[1]) {
        buffer.sharingMode = VK_SHARING_MODE_CONCURRENT;
        buffer.queueFamilyIndexCount = 2;
        buffer.pQueueFamilyIndices = families;
    }
    buffer_ = gpu.make(api.vkCreateBuffer, api.vkDestroyBuffer, buffer, action.c_str());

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
    if (place != Place::kDevice && place != Place::kRefilled) {
        void *mapping = nullptr;
        check(api.vkMapMemory(gpu.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapping),
              "map memory");
        mapping_ = static_cast<std::byte *>(mapping);
    }
}

Buffer::Buffer(const Gpu &gpu, const void *pages, size_t bytes)
    : size_(round_up(bytes, kPageBytes)) {
    constexpr const char *kAction = "pin the host's memory";
    constexpr auto kKind = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
    const VolkDeviceTable &api = gpu.api();
    const VkExternalMemoryBufferCreateInfo external{
        .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kKind};
    buffer_ = gpu.make(api.vkCreateBuffer, api.vkDestroyBuffer,
                       VkBufferCreateInfo{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                          .pNext = &external,
                                          .size = size_,
                                          .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT},
                       kAction);

    VkMemoryRequirements needs{};
    api.vkGetBufferMemoryRequirements(gpu.device(), handle(), &needs);
    VkMemoryHostPointerPropertiesEXT offered{
        .sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
    check(api.vkGetMemoryHostPointerPropertiesEXT(gpu.device(), kKind, pages, &offered), kAction);
    const uint32_t types = needs.size <= size_ ? needs.memoryTypeBits & offered.memoryTypeBits : 0;
    const VkImportMemoryHostPointerInfoEXT imported{
        .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
        .handleType = kKind,
        .pHostPointer = const_cast<void *>(pages)};
    memory_ = gpu.allocate(
        {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
         .pNext = &imported,
         .allocationSize = size_},
        find_memory_types(gpu.hardware().memory, types, wish_for(Place::kDownload)), kAction);
    check(api.vkBindBufferMemory(gpu.device(), handle(), memory_.get(), 0), kAction);
}

} // namespace backplane::vulkan
