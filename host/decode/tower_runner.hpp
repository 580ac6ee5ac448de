// Runs a model's tower for images, and keeps its latest results.
#pragma once

#include <list>
#include <unordered_map>

#include "encoder.hpp"
#include "step_inputs.hpp"
#include "towers/tower.hpp"

namespace backplane {

// The weights go to the devices only when the first tile comes.
class TowerRunner {
public:
    TowerRunner(const Model &model, std::vector<Device> devices, EngineOptions options);

    std::shared_ptr<const TileRows> encode(const ImageTile &tile);

    uint64_t encoded_tiles() const { return encoded_tiles_; }
    std::vector<std::string> device_ids() const; // none before the first tile

private:
    struct Patches {
        std::vector<int32_t> tokens;
        std::vector<uint32_t> selected;
        std::vector<float> levels;
        std::vector<float> coordinates;
        std::vector<float> positions;
    };

    struct Result {
        std::string digest;
        std::shared_ptr<const TileRows> rows;
        size_t bytes = 0;
    };

    void load_for(uint32_t patch_count);
    Patches cut(const Pixels &pixels);
    void add_position(ImageSize grid, uint32_t row, uint32_t column, std::vector<float> &positions);

    Tower tower_;
    ModelGraph graph_;
    std::vector<Device> devices_;
    EngineOptions options_;
    std::unique_ptr<Encoder> encoder_;
    std::unordered_map<uint32_t, std::vector<float>> position_rows_; // that were needed so far
    std::list<Result> results_; // the least recently used first
    size_t result_bytes_ = 0;
    uint64_t encoded_tiles_ = 0;
};

} // namespace backplane
