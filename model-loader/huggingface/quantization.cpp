#include "quantization.hpp"

#include <algorithm>

namespace backplane {
namespace {

FileError no_exact_type(const JsonNode &setting) {
    return setting.unsupported("no weight type holds such a model exactly; download the "
                               "unquantized model, or a GGUF file");
}

void require_one_of(const JsonNode &setting, std::initializer_list<std::string_view> allowed) {
    if (setting && (!setting.is_string() || std::ranges::count(allowed, setting.text()) == 0)) {
        throw no_exact_type(setting);
    }
}

// With a zero point, 8 bits give differences of 9. A group of -1 is the whole row.
void check_integers(const JsonNode &bits, const JsonNode &group, const JsonNode &symmetric) {
    if (bits.size_or(4) != 4 && bits.size() != 8) {
        throw no_exact_type(bits);
    }
    if (bits.size_or(4) == 8 && !symmetric.flag_or(true)) {
        throw no_exact_type(symmetric);
    }
    if (group && group.number(-1, INT32_MAX) != -1 && group.size() % 32 != 0) {
        throw no_exact_type(group);
    }
}

Quantization check_awq(const JsonNode &settings) {
    check_integers(settings["bits"], settings["group_size"], {});
    if (settings["bits"].size_or(4) != 4) {
        throw no_exact_type(settings["bits"]);
    }
    for (const char *key : {"version", "format", "checkpoint_format"}) {
        require_one_of(settings[key], {"gemm", "GEMM"});
    }
    return Quantization::awq;
}

Quantization check_gptq(const JsonNode &settings) {
    const JsonNode group = settings["group_size"];
    check_integers(settings["bits"], group, settings["sym"]);
    // The columns that share a scale are then scattered over the row.
    if (settings["desc_act"].flag_or(false) && !settings["static_groups"].flag_or(false) &&
        (!group || group.number(-1, INT32_MAX) != -1)) {
        throw no_exact_type(settings["desc_act"]);
    }
    settings["is_marlin_format"].require_default(false);
    require_one_of(settings["rotation"], {});
    const JsonNode format =
        settings[settings["checkpoint_format"] ? "checkpoint_format" : "format"];
    require_one_of(format, {"gptq", "gptq_v2"});
    return format.text_or("") == "gptq_v2" ? Quantization::gptq_v2 : Quantization::gptq;
}

// Older files spell the sides of a block as text, and then have the usual ones.
void note_block(const JsonNode &sides, Quantization &quantization) {
    if (sides.is_array() && sides.members().size() == 2) {
        quantization.blocks.push_back({sides.members()[0].size(), sides.members()[1].size()});
    } else if (sides && !sides.is_string()) {
        throw sides.must_be("a pair of numbers");
    }
}

Quantization scaled_floats(Quantization::Packing packing, bool fp8_activations) {
    Quantization quantization(packing);
    quantization.scales_floats = true;
    quantization.fp8_activations = fp8_activations;
    return quantization;
}

Quantization check_fp8(const JsonNode &settings) {
    require_one_of(settings["fmt"], {"e4m3"});
    Quantization quantization = scaled_floats(Quantization::none, true);
    note_block(settings["weight_block_size"], quantization);
    return quantization;
}

// The other algorithms of ModelOpt also scale each activation, or pack integers.
Quantization check_modelopt(const JsonNode &settings) {
    const JsonNode algorithm = settings["quant_algo"];
    require_one_of(algorithm, {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4",
                               "W4A16_NVFP4", "MIXED_PRECISION"});
    return scaled_floats(Quantization::none, algorithm.text_or("") != "FP8_PB_WO");
}

Quantization check_compressed_tensors(const JsonNode &settings) {
    require_one_of(settings["sparsity_config"]["format"], {"dense"});
    if (const JsonNode transforms = settings["transform_config"]; !transforms.members().empty()) {
        throw no_exact_type(transforms);
    }
    Quantization quantization = scaled_floats(Quantization::compressed_tensors, false);
    for (const JsonNode &group : settings["config_groups"].members()) {
        require_one_of(group["format"] ? group["format"] : settings["format"],
                       {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                        "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized",
                        "mixed-precision"});
        const JsonNode weights = group["weights"];
        if (const JsonNode order = weights["actorder"]; order.is_string() || order.flag_or(false)) {
            require_one_of(order, {"weight", "static"});
        }
        if (weights["type"].text_or("int") == "int") {
            require_one_of(weights["strategy"], {"group", "channel"});
            check_integers(weights["num_bits"], weights["group_size"], weights["symmetric"]);
            continue;
        }
        require_one_of(weights["type"], {"float"});
        if (!weights["symmetric"].flag_or(true)) {
            throw no_exact_type(weights["symmetric"]);
        }
        note_block(weights["block_structure"], quantization);
        const JsonNode inputs = group["input_activations"];
        quantization.fp8_activations |=
            inputs["type"].text_or("") == "float" && inputs["num_bits"].size_or(8) == 8;
    }
    return quantization;
}

} // namespace

Quantization quantization_of(const JsonNode &config) {
    const JsonNode settings = config["quantization_config"];
    const std::string method = settings["quant_method"].text_or("");
    if (!settings || method == "mxfp4") {
        return Quantization::none;
    }
    if (method == "awq") {
        return check_awq(settings);
    }
    if (method == "gptq") {
        return check_gptq(settings);
    }
    if (method == "compressed-tensors") {
        return check_compressed_tensors(settings);
    }
    if (method == "fp8" || method == "fbgemm_fp8" || method == "mxfp8") {
        return check_fp8(settings);
    }
    if (method.starts_with("modelopt") || (method.empty() && settings["quant_algo"])) {
        return check_modelopt(settings);
    }
    throw(method.empty() ? settings : settings["quant_method"])
        .unsupported("the methods known are awq, compressed-tensors, fbgemm_fp8, fp8, gptq, "
                     "modelopt, mxfp4 and mxfp8; download the unquantized model, or a GGUF file");
}

} // namespace backplane
