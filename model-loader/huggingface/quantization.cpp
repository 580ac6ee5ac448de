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

Quantization check_compressed_tensors(const JsonNode &settings) {
    require_one_of(settings["sparsity_config"]["format"], {"dense"});
    if (const JsonNode transforms = settings["transform_config"]; !transforms.members().empty()) {
        throw no_exact_type(transforms);
    }
    for (const JsonNode &group : settings["config_groups"].members()) {
        const JsonNode format = group["format"] ? group["format"] : settings["format"];
        require_one_of(format, {"pack-quantized", "int-quantized", "mxfp4-pack-quantized"});
        if (format.text_or("") == "mxfp4-pack-quantized") {
            continue;
        }
        const JsonNode weights = group["weights"];
        require_one_of(weights["type"], {"int"});
        require_one_of(weights["strategy"], {"group", "channel"});
        if (const JsonNode order = weights["actorder"]; order.is_string() || order.flag_or(false)) {
            require_one_of(order, {"weight", "static"});
        }
        check_integers(weights["num_bits"], weights["group_size"], weights["symmetric"]);
    }
    return Quantization::compressed_tensors;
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
    throw(method.empty() ? settings : settings["quant_method"])
        .unsupported("the methods known are awq, compressed-tensors, gptq and mxfp4; download the "
                     "unquantized model, or a GGUF file");
}

} // namespace backplane
