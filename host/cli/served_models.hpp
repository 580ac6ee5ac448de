// The models of `serve`: which there are, and how the flags load one.
#pragma once

#include "embedding_flags.hpp"
#include "engine_flags.hpp"
#include "json_output.hpp"
#include "model_pool.hpp"
#include "sampling_flags.hpp"
#include "template_flags.hpp"

namespace backplane {

// The options that hold for every model of a server.
struct ServingFlags {
    explicit ServingFlags(CommandLine &line);

    EngineFlags engine;
    EscapeFlags escapes;
    SamplingFlags sampling;
    TemplateFlags chat;
    EmbeddingChoice embedding; // is for the model that the flags name, or else for all
    uint32_t queue = 1024;
    std::string alias;
};

class ServedModels final : public ModelSource {
public:
    // Offers the model that the flags name. Unless `is_single`, it offers all on this machine too.
    ServedModels(const ServingFlags &flags, bool is_single)
        : flags_(flags), is_single_(is_single) {}

    // Opens the devices. A single model is loaded now, and any other when it is asked for.
    std::unique_ptr<ModelPool> make_pool(ModelPool::Limits limits);

    std::vector<OfferedModel> list() override;
    OfferedModel find(const std::string &name) override;
    std::unique_ptr<PooledModel> open(const OfferedModel &offer) override;

    // Returns the JSON of --list-devices, with what the pool's models use now.
    std::string describe_devices(const ModelPool &pool) const;

private:
    class Hosted;

    std::vector<hub::LocalModel> local_models() const;
    OfferedModel offer_of(const hub::LocalModel &model, std::string &problem);
    EmbeddingChoice embedding_for(const std::string &name) const;
    void open_devices();

    const ServingFlags &flags_;
    const bool is_single_;
    std::optional<hub::LocalModel> named_; // by -m or -hf
    std::optional<Registry> registry_;
    std::vector<Device> devices_;
    std::shared_ptr<Session> cpu_session_; // whose threads several models share

    // Reading a header takes a while, so each file's is read once for as long as it is unchanged.
    struct Examined {
        int64_t modified = 0;
        uint64_t bytes = 0;
        Examination result;
    };
    std::mutex mutex_; // guards the map
    std::map<std::filesystem::path, Examined> examined_;
};

} // namespace backplane
