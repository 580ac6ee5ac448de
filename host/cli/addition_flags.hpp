// The options that add adapters, or a tower for images, to a model.
#pragma once

#include "common_options.hpp"
#include "model.hpp"

namespace backplane {

// Each command declares only those that it has a use for.
class AdditionFlags {
public:
    AdditionFlags(CommandLine &line, const CommonOptions &common);
    AdditionFlags(const AdditionFlags &) = delete;
    AdditionFlags &operator=(const AdditionFlags &) = delete;

    // The files that the options name go only to the model that they name. Any other gets just its
    // own tower.
    void apply(Model &model, bool is_named, const LoadOptions &options) const;

    bool names_files() const { return !adapters_.empty() || !projector_.empty(); }

private:
    void add_adapters(const std::string &list, bool have_scales);
    void attach_own_tower(Model &model, const LoadOptions &options) const;

    const CommonOptions &common_;
    bool serves_;
    bool takes_images_;
    std::vector<std::pair<std::filesystem::path, float>> adapters_;
    std::filesystem::path projector_;
    uint32_t max_image_tokens_ = 0;
};

} // namespace backplane
