// Reads the quantization_config of a config.json.
#pragma once

#include "json_file.hpp"
#include "scaled_blocks.hpp"

namespace backplane {

struct Quantization {
    // Says how a folder packs its matrices of integers, which their names do not always tell.
    enum Packing {
        none, // or floats of 4 or 8 bits
        awq,
        gptq,    // whose zero points are stored less 1
        gptq_v2, // whose zero points are stored as they are
        compressed_tensors,
    };

    Quantization(Packing how = none) : packing(how) {}

    Packing packing;
    bool scales_floats = false;     // Every matrix of 8-bit floats then has scales.
    bool fp8_activations = false;   // Those matrices were made for activations of 8-bit floats.
    std::vector<ScaleBlock> blocks; // that they may have, beside whole rows and matrices
};

// Refuses, by name, the settings whose weights no type of ours holds exactly.
Quantization quantization_of(const JsonNode &config);

} // namespace backplane
