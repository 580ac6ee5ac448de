// One rank's layers, loaded on its devices. A step passes through the stages in the order of their
// ranks, and the last sends the model's outputs back to the first.
#pragma once

#include <map>

#include "model_slice.hpp"
#include "pipeline.hpp"
#include "world.hpp"

namespace backplane::cluster {

class Stage {
public:
    // All ranks make theirs together, of the same model. `devices` is as choose_devices gives it.
    // Rank 0's options count, but for the threads and what goes to a GPU, which are each rank's
    // own. Throws JobFailure.
    Stage(const World &world, const ModelGraph &model, std::vector<Device> devices,
          EngineOptions options);

    const World &world() const { return world_; }
    const ModelSlice &slice() const { return slice_; }
    Pipeline &pipeline() const { return *pipeline_; }

    // Of its own layers.
    std::vector<WeightSource> weight_sources() const;

    // Of every rank.
    const std::vector<std::string> &device_ids() const { return device_ids_; }
    const std::string &summary() const { return summary_; }

    // Computes its part of a packed step, and passes that on.
    void run(std::span<const uint32_t> words);

    // For the ranks after the first: runs the steps that arrive, until the previous rank stops.
    void follow();

    // Tells the next rank that no step will come.
    void stop() const;

private:
    void load(const std::vector<Device> &devices, EngineOptions options);
    std::span<float> buffer(uint32_t value, uint32_t rows);
    bool is_last() const { return world_.rank() + 1 == world_.size(); }

    const World &world_;
    ModelSlice slice_;
    std::unique_ptr<Pipeline> pipeline_;
    std::map<uint32_t, std::vector<float>> buffers_; // by value
    std::vector<std::string> device_ids_;
    std::string summary_;
};

} // namespace backplane::cluster
