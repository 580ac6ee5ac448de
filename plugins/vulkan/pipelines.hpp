// Compute pipelines, compiled when first used and remembered on disk.
#pragma once

#include <future>
#include <map>
#include <span>

#include "gpu.hpp"

namespace backplane::vulkan {

// The most that every device allows.
constexpr uint32_t kPushConstantBytes = 128;

struct ShaderVariant {
    std::string_view name;
    std::vector<uint32_t> constants; // in the order of their ids
    bp_type type = BP_NONE;          // for a build that knows this one alone, if there is one

    auto operator<=>(const ShaderVariant &) const = default;
};

class Pipelines {
public:
    // Without a directory, nothing is remembered.
    Pipelines(const Gpu &gpu, const std::filesystem::path &cache_directory);

    // All share one layout, of push constants alone.
    VkPipelineLayout layout() const { return layout_.get(); }

    // Each compiles on a thread of its own, since a first step needs a dozen at once.
    using Future = std::shared_future<Owned<VkPipeline>>;
    const Future &get(const ShaderVariant &variant);

    // A cache that cannot be written is no error.
    void save() noexcept;

private:
    Owned<VkPipeline> compile(const ShaderVariant &variant) const;

    const Gpu &gpu_;
    std::filesystem::path file_;
    size_t saved_bytes_ = 0;
    Owned<VkPipelineLayout> layout_;
    Owned<VkPipelineCache> cache_;

    std::mutex mutex_;
    std::map<ShaderVariant, Future> pipelines_;
};

// Returns SPIR-V by the name of its file in shaders/, or of its variant. The build generates the
// definition.
std::span<const uint32_t> shader_code(std::string_view name);

} // namespace backplane::vulkan
