// Reads the quantization_config of a config.json.
#pragma once

#include "json_file.hpp"

namespace backplane {

// Says how a folder packs its matrices of integers, which their names do not always tell.
enum class Quantization {
    none, // or MXFP4
    awq,
    gptq,    // whose zero points are stored less 1
    gptq_v2, // whose zero points are stored as they are
    compressed_tensors,
};

// Refuses, by name, the settings whose weights no type of ours holds exactly.
Quantization quantization_of(const JsonNode &config);

} // namespace backplane
