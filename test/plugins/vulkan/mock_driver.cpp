// A Vulkan driver that describes devices and opens them, but computes nothing. Variables steer it:
//
//   MOCK_VULKAN_DEVICES   its devices, separated by semicolons. Each is a name and then any of
//                           integrated, software   its type, if it is not discrete
//                           gib=N                  its memory (8)
//                           card=N                 the UUID and address of the mock CUDA card N
//                           uuid=N, bus=N          only the one or the other, of that card
//                           nvidia                 its maker
//                           driver=NAME            `dozen` translates to another API
//                           old, no-addresses      it has Vulkan 1.1, or lacks bufferDeviceAddress
//                           portable               it has VK_KHR_portability_subset
//                           room=N                 the MiB of its memory that it really gives;
//                           without
//                                                  this it makes no buffer at all
//                           host=N                 the MiB of the host's memory that it gives (64)
//                           largest=N              the MiB of its largest allocation (4096)
//                           budget                 it reports what is used of its memory
//                           signed, mixed          the integer dot products that it accelerates
//                           matrices               it has cooperative matrices
//                           no-device-scope        its memory model lacks that scope
//   MOCK_VULKAN_FAIL      FUNCTION=RESULT
//   MOCK_VULKAN_LOG       a file that hears of every object that is made or destroyed
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include <vulkan/vk_icd.h>

#include "matrix_extension.hpp"

namespace {

std::string variable(const std::string &name) {
    const char *value = std::getenv(("MOCK_VULKAN_" + name).c_str());
    return value ? value : "";
}

void log(const std::string &line) {
    std::ofstream(variable("LOG"), std::ios::app) << line << '\n';
}

VkResult planned_result(const std::string &function) {
    const std::string plan = variable("FAIL");
    return plan.starts_with(function + "=")
               ? static_cast<VkResult>(std::stoi(plan.substr(function.size() + 1)))
               : VK_SUCCESS;
}

// The loader keeps a pointer of its own at the start of an instance, a device or a queue.
struct Object {
    VK_LOADER_DATA loader_data{ICD_LOADER_MAGIC};
};

struct Card : Object {
    explicit Card(const std::string &description) {
        std::istringstream words(description);
        words >> name;
        for (std::string word; words >> word;) {
            const size_t equals = word.find('=');
            claims[word.substr(0, equals)] = word.substr(equals + 1);
        }
        if (has("card")) {
            claims["uuid"] = claims["bus"] = claims["card"];
        }
    }

    bool has(const std::string &claim) const { return claims.contains(claim); }
    uint32_t number(const std::string &claim) const { return std::stoul(claims.at(claim)); }

    std::string name;
    std::map<std::string, std::string> claims = {
        {"gib", "8"}, {"driver", "native"}, {"host", "64"}, {"largest", "4096"}};
    VkDeviceSize used[2] = {}; // of its own heap, and of the host's
};

struct Instance : Object {
    std::vector<Card> cards;
};

struct Device : Object {
    Object queue;
    Card *card = nullptr;
};

struct Buffer {
    VkDeviceSize size = 0;
};

struct Memory {
    VkDeviceSize *heap_usage = nullptr;
    VkDeviceSize size = 0;
    std::vector<std::byte> mapping;
};

// The second needs a feature that the plugin does not enable.
constexpr VkMemoryType kMemoryTypes[] = {
    {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0},
    {VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD, 1},
    {VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, 1}};

const Card &card_of(VkPhysicalDevice physical) {
    return *reinterpret_cast<Card *>(physical);
}

template <class Kind, class Handle>
VkResult create(const char *function, Handle *handle) {
    const VkResult result = planned_result(function);
    if (result == VK_SUCCESS) {
        log(std::string("made by ") + function);
        *handle = reinterpret_cast<Handle>(new Kind);
    }
    return result;
}

template <class Kind>
void destroy(void *handle) {
    log("destroyed");
    delete static_cast<Kind *>(handle);
}

template <class Element>
VkResult hand_out(const std::vector<Element> &elements, uint32_t *count, Element *list) {
    *count = list ? std::min<size_t>(*count, elements.size()) : elements.size();
    if (list) {
        std::copy_n(elements.begin(), *count, list);
    }
    return *count < elements.size() ? VK_INCOMPLETE : VK_SUCCESS;
}

template <class Part>
Part *find_in_chain(void *head, VkStructureType type) {
    auto *link = static_cast<VkBaseOutStructure *>(head);
    while (link && link->sType != type) {
        link = link->pNext;
    }
    return reinterpret_cast<Part *>(link);
}

VkResult create_instance(const VkInstanceCreateInfo *, const void *, VkInstance *instance) {
    const VkResult result = create<Instance>("vkCreateInstance", instance);
    std::istringstream list(variable("DEVICES"));
    for (std::string entry; result == VK_SUCCESS && std::getline(list, entry, ';');) {
        reinterpret_cast<Instance *>(*instance)->cards.emplace_back(entry);
    }
    return result;
}

VkResult list_cards(VkInstance instance, uint32_t *count, VkPhysicalDevice *list) {
    std::vector<VkPhysicalDevice> handles;
    for (Card &card : reinterpret_cast<Instance *>(instance)->cards) {
        handles.push_back(reinterpret_cast<VkPhysicalDevice>(&card));
    }
    const VkResult result = planned_result("vkEnumeratePhysicalDevices");
    return result == VK_SUCCESS ? hand_out(handles, count, list) : result;
}

VkResult list_extensions(VkPhysicalDevice physical, const char *, uint32_t *count,
                         VkExtensionProperties *list) {
    std::vector<VkExtensionProperties> extensions;
    if (card_of(physical).has("bus")) {
        extensions.push_back({VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 1});
    }
    if (card_of(physical).has("portable")) {
        extensions.push_back({"VK_KHR_portability_subset", 1});
    }
    if (card_of(physical).has("budget")) {
        extensions.push_back({VK_EXT_MEMORY_BUDGET_EXTENSION_NAME, 1});
    }
    extensions.push_back({VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, 1});
    if (card_of(physical).has("matrices")) {
        extensions.push_back({"VK_KHR_cooperative_matrix", 1});
        extensions.push_back({VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, 1});
    }
    return hand_out(extensions, count, list);
}

void describe(VkPhysicalDevice physical, VkPhysicalDeviceProperties *properties) {
    const Card &card = card_of(physical);
    *properties = {.apiVersion = card.has("old") ? VK_API_VERSION_1_1 : VK_API_VERSION_1_2,
                   .vendorID = card.has("nvidia") ? 0x10deU : 0x1002U,
                   .deviceType = card.has("software")     ? VK_PHYSICAL_DEVICE_TYPE_CPU
                                 : card.has("integrated") ? VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
                                                          : VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU};
    properties->limits.maxComputeSharedMemorySize = 48 << 10;
    properties->limits.maxComputeWorkGroupInvocations = 1024;
    properties->limits.maxComputeWorkGroupSize[0] = 1024;
    std::strcpy(properties->deviceName, card.name.c_str());
}

void describe_in_full(VkPhysicalDevice physical, VkPhysicalDeviceProperties2 *all) {
    const Card &card = card_of(physical);
    describe(physical, &all->properties);
    if (auto *identity = find_in_chain<VkPhysicalDeviceVulkan11Properties>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)) {
        for (uint32_t i = 0; i < VK_UUID_SIZE; ++i) {
            identity->deviceUUID[i] = card.has("uuid") ? 0xa0 + 0x10 * card.number("uuid") + i : 0;
        }
        identity->maxMemoryAllocationSize = VkDeviceSize{card.number("largest")} << 20;
        identity->subgroupSupportedOperations =
            VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    }
    if (auto *dot = find_in_chain<VkPhysicalDeviceShaderIntegerDotProductProperties>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES)) {
        dot->integerDotProduct4x8BitPackedSignedAccelerated = card.has("signed");
        dot->integerDotProduct4x8BitPackedMixedSignednessAccelerated = card.has("mixed");
    }
    if (auto *sizes = find_in_chain<VkPhysicalDeviceSubgroupSizeControlProperties>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES)) {
        sizes->minSubgroupSize = sizes->maxSubgroupSize = 32;
        sizes->requiredSubgroupSizeStages = VK_SHADER_STAGE_COMPUTE_BIT;
    }
    if (auto *driver = find_in_chain<VkPhysicalDeviceVulkan12Properties>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES)) {
        const std::string &name = card.claims.at("driver");
        driver->driverID = name == "dozen" ? VK_DRIVER_ID_MESA_DOZEN : VK_DRIVER_ID_MESA_RADV;
        std::strcpy(driver->driverName, name.c_str());
    }
    if (auto *address = find_in_chain<VkPhysicalDevicePCIBusInfoPropertiesEXT>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT)) {
        address->pciBus = 0x3b + card.number("bus");
    }
}

void describe_features(VkPhysicalDevice physical, VkPhysicalDeviceFeatures2 *all) {
    if (auto *core = find_in_chain<VkPhysicalDeviceVulkan12Features>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES)) {
        core->bufferDeviceAddress = !card_of(physical).has("no-addresses");
        core->shaderFloat16 = core->vulkanMemoryModel = VK_TRUE;
        core->vulkanMemoryModelDeviceScope = !card_of(physical).has("no-device-scope");
    }
    if (auto *control = find_in_chain<VkPhysicalDeviceSubgroupSizeControlFeatures>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES)) {
        control->subgroupSizeControl = control->computeFullSubgroups = VK_TRUE;
    }
}

void describe_memory(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties2 *all) {
    const Card &card = card_of(physical);
    const VkDeviceSize size = VkDeviceSize{card.number("gib")} << 30;
    all->memoryProperties = {
        .memoryTypeCount = std::size(kMemoryTypes),
        .memoryHeapCount = 2,
        .memoryHeaps = {{size, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {2 * size, 0}}};
    std::ranges::copy(kMemoryTypes, all->memoryProperties.memoryTypes);
    if (auto *budget = find_in_chain<VkPhysicalDeviceMemoryBudgetPropertiesEXT>(
            all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT)) {
        budget->heapBudget[0] = size;
        budget->heapUsage[0] = card.used[0];
    }
}

VkResult open_card(VkPhysicalDevice physical, const VkDeviceCreateInfo *info, const void *,
                   VkDevice *device) {
    for (uint32_t i = 0; i < info->enabledExtensionCount; ++i) {
        log(std::string("enabled ") + info->ppEnabledExtensionNames[i]);
    }
    const auto *core = find_in_chain<VkPhysicalDeviceVulkan12Features>(
        const_cast<void *>(info->pNext), VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
    if (core->vulkanMemoryModel) {
        log(core->vulkanMemoryModelDeviceScope ? "enabled the memory model with device scope"
                                               : "enabled the memory model alone");
    }
    const VkResult result = create<Device>("vkCreateDevice", device);
    if (result == VK_SUCCESS) {
        reinterpret_cast<Device *>(*device)->card = reinterpret_cast<Card *>(physical);
    }
    return result;
}

VkResult create_buffer(VkDevice device, const VkBufferCreateInfo *info, const void *,
                       VkBuffer *buffer) {
    if (!reinterpret_cast<Device *>(device)->card->has("room")) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    log("made by vkCreateBuffer");
    *buffer = reinterpret_cast<VkBuffer>(new Buffer{info->size});
    return VK_SUCCESS;
}

VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo *info, const void *,
                         VkDeviceMemory *memory) {
    Card &card = *reinterpret_cast<Device *>(device)->card;
    const uint32_t heap = kMemoryTypes[info->memoryTypeIndex].heapIndex;
    const VkDeviceSize room = VkDeviceSize{card.number(heap == 0 ? "room" : "host")} << 20;
    if (card.used[heap] + info->allocationSize > room) {
        return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    card.used[heap] += info->allocationSize;
    log("made " + std::to_string(info->allocationSize >> 20) + " MiB of type " +
        std::to_string(info->memoryTypeIndex));
    *memory =
        reinterpret_cast<VkDeviceMemory>(new Memory{&card.used[heap], info->allocationSize, {}});
    return VK_SUCCESS;
}

void free_memory(VkDevice, VkDeviceMemory handle, const void *) {
    const Memory &memory = *reinterpret_cast<Memory *>(handle);
    *memory.heap_usage -= memory.size;
    destroy<Memory>(handle);
}

VkResult map_memory(VkDevice, VkDeviceMemory handle, VkDeviceSize, VkDeviceSize, VkFlags,
                    void **mapping) {
    Memory &memory = *reinterpret_cast<Memory *>(handle);
    memory.mapping.resize(memory.size);
    *mapping = memory.mapping.data();
    return VK_SUCCESS;
}

VkResult create_shader(VkDevice, const VkShaderModuleCreateInfo *info, const void *,
                       VkShaderModule *shader) {
    // After its header of five words, a module opens with its OpCapability instructions.
    for (const uint32_t *word = info->pCode + 5; *word == 0x20011; word += 2) {
        log("capability " + std::to_string(word[1]));
    }
    return create<Object>("vkCreateShaderModule", shader);
}

VkResult create_pipeline(VkDevice, VkPipelineCache, uint32_t,
                         const VkComputePipelineCreateInfo *info, const void *,
                         VkPipeline *pipeline) {
    const VkSpecializationInfo &constants = *info->stage.pSpecializationInfo;
    for (const auto &entry : std::span(constants.pMapEntries, constants.mapEntryCount)) {
        const uint32_t value = static_cast<const uint32_t *>(constants.pData)[entry.offset / 4];
        log("constant " + std::to_string(entry.constantID) + " is " + std::to_string(value));
    }
    return create<Object>("vkCreateComputePipelines", pipeline);
}

VkResult list_matrix_shapes(VkPhysicalDevice, uint32_t *count,
                            VkCooperativeMatrixPropertiesKHR *list) {
    return hand_out({{.MSize = 16,
                      .NSize = 16,
                      .KSize = 16,
                      .AType = VK_COMPONENT_TYPE_FLOAT16_KHR,
                      .BType = VK_COMPONENT_TYPE_FLOAT16_KHR,
                      .CType = VK_COMPONENT_TYPE_FLOAT32_KHR,
                      .ResultType = VK_COMPONENT_TYPE_FLOAT32_KHR,
                      .scope = VK_SCOPE_SUBGROUP_KHR}},
                    count, list);
}

template <class Function>
PFN_vkVoidFunction erased(Function function) {
    return reinterpret_cast<PFN_vkVoidFunction>(+function);
}

// The loader turns down a driver that lacks these, though nothing calls them.
constexpr const char *kUncalled[] = {
    "vkGetPhysicalDeviceFeatures", "vkGetPhysicalDeviceMemoryProperties",
    "vkGetPhysicalDeviceFormatProperties", "vkGetPhysicalDeviceImageFormatProperties",
    "vkGetPhysicalDeviceSparseImageFormatProperties"};

// These succeed, and do nothing.
constexpr const char *kIdle[] = {
    "vkBeginCommandBuffer", "vkBindBufferMemory",   "vkCmdBindPipeline",  "vkCmdCopyBuffer",
    "vkCmdDispatch",        "vkCmdPipelineBarrier", "vkCmdPushConstants", "vkEndCommandBuffer",
    "vkQueueSubmit",        "vkQueueWaitIdle",      "vkResetCommandPool", "vkResetFences",
    "vkWaitForFences"};

#define PLAIN_OBJECT(Name)                                                                         \
    {"vkCreate" #Name, erased([](VkDevice, const void *, const void *, Vk##Name *handle) {         \
         return create<Object>("vkCreate" #Name, handle);                                          \
     })},                                                                                          \
    {                                                                                              \
        "vkDestroy" #Name,                                                                         \
            erased([](VkDevice, Vk##Name handle, const void *) { destroy<Object>(handle); })       \
    }

PFN_vkVoidFunction find_function(const void *, const char *name) {
    static const std::map<std::string, PFN_vkVoidFunction> functions = {
        {"vkEnumerateInstanceVersion", erased([](uint32_t *version) {
             *version = VK_API_VERSION_1_2;
             return VK_SUCCESS;
         })},
        {"vkEnumerateInstanceExtensionProperties",
         erased([](const char *, uint32_t *count, VkExtensionProperties *list) {
             return hand_out({}, count, list);
         })},
        {"vkCreateInstance", erased(create_instance)},
        {"vkDestroyInstance",
         erased([](VkInstance instance, const void *) { destroy<Instance>(instance); })},
        {"vkEnumeratePhysicalDevices", erased(list_cards)},
        {"vkEnumerateDeviceExtensionProperties", erased(list_extensions)},
        {"vkGetPhysicalDeviceProperties", erased(describe)},
        {"vkGetPhysicalDeviceProperties2", erased(describe_in_full)},
        {"vkGetPhysicalDeviceFeatures2", erased(describe_features)},
        {"vkGetPhysicalDeviceMemoryProperties2", erased(describe_memory)},
        {"vkGetPhysicalDeviceQueueFamilyProperties",
         erased([](VkPhysicalDevice, uint32_t *count, VkQueueFamilyProperties *list) {
             hand_out({{.queueFlags = VK_QUEUE_COMPUTE_BIT, .queueCount = 1}}, count, list);
         })},
        {"vkCreateDevice", erased(open_card)},
        {"vkDestroyDevice", erased([](VkDevice device, const void *) { destroy<Device>(device); })},
        {"vkGetDeviceProcAddr", erased(find_function)},
        {"vkGetDeviceQueue", erased([](VkDevice device, uint32_t, uint32_t, VkQueue *queue) {
             *queue = reinterpret_cast<VkQueue>(&reinterpret_cast<Device *>(device)->queue);
         })},
        {"vkGetPipelineCacheData", erased([](VkDevice, VkPipelineCache, size_t *size, void *) {
             *size = 0;
             return VK_SUCCESS;
         })},
        {"vkCreateBuffer", erased(create_buffer)},
        {"vkDestroyBuffer",
         erased([](VkDevice, VkBuffer buffer, const void *) { destroy<Buffer>(buffer); })},
        {"vkGetBufferMemoryRequirements",
         erased([](VkDevice, VkBuffer buffer, VkMemoryRequirements *needs) {
             *needs = {reinterpret_cast<Buffer *>(buffer)->size, 256, UINT32_MAX};
         })},
        {"vkGetBufferDeviceAddress",
         erased([](VkDevice, const void *) { return VkDeviceAddress{1} << 32; })},
        {"vkAllocateMemory", erased(allocate_memory)},
        {"vkFreeMemory", erased(free_memory)},
        {"vkMapMemory", erased(map_memory)},
        {"vkAllocateCommandBuffers",
         erased([](VkDevice, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *commands) {
             *commands =
                 reinterpret_cast<VkCommandBuffer>(info->commandPool); // which outlives them
             reinterpret_cast<Object *>(info->commandPool)->loader_data = {ICD_LOADER_MAGIC};
             return VK_SUCCESS;
         })},
        {"vkCreateComputePipelines", erased(create_pipeline)},
        {"vkDestroyPipeline",
         erased([](VkDevice, VkPipeline pipeline, const void *) { destroy<Object>(pipeline); })},
        {"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", erased(list_matrix_shapes)},
        {"vkCreateShaderModule", erased(create_shader)},
        {"vkDestroyShaderModule",
         erased([](VkDevice, VkShaderModule shader, const void *) { destroy<Object>(shader); })},
        PLAIN_OBJECT(PipelineLayout),
        PLAIN_OBJECT(PipelineCache),
        PLAIN_OBJECT(CommandPool),
        PLAIN_OBJECT(Fence),
    };
    if (std::ranges::count(kUncalled, std::string_view(name)) != 0) {
        return std::abort;
    }
    if (std::ranges::count(kIdle, std::string_view(name)) != 0) {
        return erased([] { return VK_SUCCESS; });
    }
    const auto found = functions.find(name);
    return found == functions.end() ? nullptr : found->second;
}

} // namespace

extern "C" VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    *version = std::min(*version, 5U);
    return VK_SUCCESS;
}

extern "C" PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    return find_function(instance, name);
}

// The loader asks here for functions of a physical device that are newer than itself.
extern "C" PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance,
                                                              const char *name) {
    return std::string_view(name).starts_with("vkGetPhysicalDevice") ? find_function(instance, name)
                                                                     : nullptr;
}
