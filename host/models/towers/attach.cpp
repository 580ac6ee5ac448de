#include "attach.hpp"

#include <fmt/core.h>

#include "additions.hpp"
#include "tower.hpp"

namespace backplane {
namespace {

void require_token(const Model &model, const Model &tower, const std::string &name) {
    const StringList &tokens = model.metadata.get_strings("tokenizer.ggml.tokens");
    for (size_t id = 0; id < tokens.size(); ++id) {
        if (tokens[id] == name) {
            return;
        }
    }
    throw std::runtime_error(
        fmt::format("the tower in {} needs the token {}, which the model lacks; use the projector "
                    "that is published with this model",
                    tower.path.string(), name));
}

} // namespace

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
        const Tower described = describe_tower(tower);
        const auto architecture = model.metadata.get<std::string>("general.architecture");
        if (model.metadata.contains(architecture + ".attention.indexer.top_k")) {
            throw std::runtime_error("images are not supported in a model with sparse attention, "
                                     "whose indexer lacks their coordinates; use --no-mmproj");
        }
        build_tower_graph(described);
        require_token(model, *tower, described.marker);
        require_token(model, *tower, described.filler);
        model.tower = std::move(tower);
        drop_notice();
    } catch (const std::exception &error) {
        if (!projector.empty()) {
            throw;
        }
        drop_notice();
        model.notices.push_back(fmt::format("it runs as text ({})", error.what()));
    }
}

} // namespace backplane
