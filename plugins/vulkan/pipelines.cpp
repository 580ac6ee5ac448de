#include "pipelines.hpp"

#include <fstream>
#include <random>
#include <sstream>

#include "portable_matrices.hpp"

namespace backplane::vulkan {
namespace {

// This specialization constant of columns.comp follows from the hardware, not from the dispatch.
// The other shaders ignore it.
constexpr uint32_t kSignedDotId = 100;

// Drivers trust a cache's bytes, so the file opens with a line that holds their hash.
std::string checksum(const std::string &data) {
    return std::to_string(std::hash<std::string>()(data));
}

std::string read_cache(const std::filesystem::path &path) {
    std::ifstream file(path, std::ios::binary);
    std::string expected;
    std::getline(file, expected);
    std::ostringstream data;
    data << file.rdbuf();
    return checksum(data.str()) == expected ? data.str() : "";
}

} // namespace

Pipelines::Pipelines(const Gpu &gpu, const std::filesystem::path &cache_directory) : gpu_(gpu) {
    const VolkDeviceTable &api = gpu.api();
    const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushConstantBytes};
    layout_ =
        gpu.make(api.vkCreatePipelineLayout, api.vkDestroyPipelineLayout,
                 VkPipelineLayoutCreateInfo{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                            .pushConstantRangeCount = 1,
                                            .pPushConstantRanges = &range},
                 "make a pipeline layout");

    // A driver ignores what another version of it has written.
    const VkPhysicalDeviceProperties &properties = gpu.hardware().properties;
    if (!cache_directory.empty()) {
        file_ = cache_directory / ("vulkan-" + std::to_string(properties.vendorID) + "-" +
                                   std::to_string(properties.deviceID));
    }
    const std::string data = read_cache(file_);
    saved_bytes_ = data.size();
    cache_ =
        gpu.make(api.vkCreatePipelineCache, api.vkDestroyPipelineCache,
                 VkPipelineCacheCreateInfo{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                           .initialDataSize = data.size(),
                                           .pInitialData = data.data()},
                 "make a pipeline cache");
}

const Pipelines::Future &Pipelines::get(const ShaderVariant &variant) {
    const std::lock_guard lock(mutex_);
    Future &pipeline = pipelines_[variant];
    if (!pipeline.valid()) {
        pipeline = std::async(std::launch::async, &Pipelines::compile, this, variant);
    }
    return pipeline;
}

Owned<VkPipeline> Pipelines::compile(const ShaderVariant &variant) const {
    const VolkDeviceTable &api = gpu_.api();
    const std::span own =
        shader_code(std::string(variant.name) + "_" + std::to_string(variant.type));
    const std::vector<uint32_t> code =
        with_portable_matrices(own.empty() ? shader_code(variant.name) : own);
    const auto module =
        gpu_.make(api.vkCreateShaderModule, api.vkDestroyShaderModule,
                  VkShaderModuleCreateInfo{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                           .codeSize = std::span(code).size_bytes(),
                                           .pCode = code.data()},
                  "load a shader");

    std::vector<VkSpecializationMapEntry> entries;
    for (uint32_t id = 0; id < variant.constants.size(); ++id) {
        entries.push_back({id, id * uint32_t{sizeof(uint32_t)}, sizeof(uint32_t)});
    }
    std::vector<uint32_t> values(variant.constants.begin(), variant.constants.end());
    entries.push_back(
        {kSignedDotId, static_cast<uint32_t>(std::span(values).size_bytes()), sizeof(uint32_t)});
    values.push_back(gpu_.hardware().uses_signed_dot);
    const VkSpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(),
                                         std::span(values).size_bytes(), values.data()};
    VkComputePipelineCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module.get(),
                  .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = layout()};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = 32};
    if (variant.name.ends_with("tiles")) { // the shaders that use subgroups
        chain(info.stage, subgroups);
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }

    VkPipeline pipeline = VK_NULL_HANDLE;
    check(api.vkCreateComputePipelines(gpu_.device(), cache_.get(), 1, &info, nullptr, &pipeline),
          "compile a shader");
    return {pipeline, {gpu_.device(), api.vkDestroyPipeline}};
}

void Pipelines::save() noexcept try {
    const std::lock_guard lock(mutex_);
    size_t size = 0;
    check(gpu_.api().vkGetPipelineCacheData(gpu_.device(), cache_.get(), &size, nullptr),
          "size a cache");
    if (file_.empty() || size == saved_bytes_) {
        return;
    }
    std::string data(size, '\0');
    check(gpu_.api().vkGetPipelineCacheData(gpu_.device(), cache_.get(), &size, data.data()),
          "read a cache");
    data.resize(size);

    std::filesystem::create_directories(file_.parent_path());
    const std::string temporary = file_.string() + "." + std::to_string(std::random_device()());
    std::ofstream file(temporary, std::ios::binary);
    file << checksum(data) << '\n' << data;
    file.close();
    if (file) {
        std::filesystem::rename(temporary, file_);
    } else {
        std::filesystem::remove(temporary);
    }
    saved_bytes_ = size;
} catch (const std::exception &) { // NOLINT(bugprone-empty-catch)
}

} // namespace backplane::vulkan
