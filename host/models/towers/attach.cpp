#include "attach.hpp"

#include <fmt/core.h>

#include "additions.hpp"
#include "tower.hpp"

namespace backplane {

void attach_tower(Model &model, const std::filesystem::path &projector, const LoadOptions &options,
                  uint32_t max_tokens) {
    const auto drop_notice = [&] {
        std::erase_if(model.notices, [](const std::string &notice) {
            return notice.starts_with("it runs as text");
        });
    };
    try {
        std::optional<Model> found = read_tower(model, projector, options);
        if (!found) {
            return;
        }
        if (max_tokens != 0) {
            found->metadata.set("clip.vision.max_soft_tokens", max_tokens);
        }
        auto tower = std::make_shared<const Model>(*std::move(found));
        build_tower_graph(describe_tower(tower));
        model.tower = std::move(tower);
        drop_notice();
    } catch (const std::runtime_error &error) {
        if (!projector.empty()) {
            throw;
        }
        drop_notice();
        model.notices.push_back(fmt::format("it runs as text ({})", error.what()));
    }
}

} // namespace backplane
