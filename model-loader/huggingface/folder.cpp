#include "folder.hpp"

#include <algorithm>
#include <set>

#include "architecture.hpp"
#include "safetensors.hpp"
#include "tensor_views.hpp"
#include "tokenizer_files.hpp"

namespace backplane::huggingface {
namespace {

namespace fs = std::filesystem;

// In the download cache a model lies in models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const fs::path &folder) {
    const fs::path path = fs::canonical(folder);
    const std::string repository = path.parent_path().parent_path().filename().string();
    return path.parent_path().filename() == "snapshots" && repository.starts_with("models--")
               ? repository.substr(repository.rfind("--") + 2)
               : path.filename().string();
}

Architecture translate_config(const JsonNode &config, Metadata &metadata) {
    if (const JsonNode method = config["quantization_config"]) {
        throw method.unsupported("download the unquantized model, or a GGUF file");
    }
    const JsonNode type = config["model_type"];
    metadata.set("general.architecture", type.text());
    if (type.text() == "llama") {
        return translate_llama(config, metadata);
    }
    if (type.text() == "gpt2") {
        return translate_gpt2(config, metadata);
    }
    throw type.unsupported("the architectures known are llama and gpt2");
}

// "model.layers.7.mlp.up_proj.weight" is {"layers.*.mlp.up_proj", "7", ".weight"}.
struct TensorName {
    std::string pattern;
    std::string layer;
    std::string suffix;
};

TensorName parse_name(std::string_view name, std::string_view prefix) {
    if (name.starts_with(prefix)) {
        name.remove_prefix(prefix.size());
    }
    const size_t last_dot = std::min(name.rfind('.'), name.size());
    TensorName parsed{.pattern = std::string(name.substr(0, last_dot)),
                      .suffix = std::string(name.substr(last_dot))};
    if (const size_t dot = parsed.pattern.find('.'); dot != std::string::npos) {
        const size_t length = parsed.pattern.find_first_not_of("0123456789", dot + 1) - (dot + 1);
        parsed.layer = parsed.pattern.substr(dot + 1, length);
        parsed.pattern.replace(dot + 1, length, "*");
    }
    return parsed;
}

Tensor translate_tensor(Tensor tensor, const Architecture &architecture, const fs::path &folder) {
    const TensorName name = parse_name(tensor.name, architecture.tensor_prefix);
    const auto rule = std::ranges::find(architecture.tensors, name.pattern, &TensorRule::name);
    if (rule == architecture.tensors.end() || tensor.shape.size() > 2 ||
        (name.suffix != ".weight" && name.suffix != ".bias")) {
        throw FileError(folder,
                        "tensor {} has no place in the architecture that config.json names; only "
                        "plain language models are supported",
                        quoted_excerpt(tensor.name));
    }
    if (tensor.shape.size() == 1) {
        tensor = widened_to_f32(std::move(tensor));
    } else if (rule->rearrange) {
        tensor = rule->rearrange(std::move(tensor));
    }
    tensor.name = std::string(rule->gguf_name) + name.suffix;
    if (const size_t star = tensor.name.find('*'); star != std::string::npos) {
        tensor.name.replace(star, 1, name.layer);
    }
    return tensor;
}

void translate_tensors(Model &model, const Architecture &architecture) {
    std::set<std::string> names;
    for (Tensor &tensor : model.tensors) {
        tensor = translate_tensor(std::move(tensor), architecture, model.path);
        if (!names.insert(tensor.name).second) {
            throw FileError(model.path, "tensor {} is stored twice; download the model again",
                            quoted_excerpt(tensor.name));
        }
    }
    // To GGUF, a missing output matrix means tied embeddings.
    if (!architecture.ties_embeddings && !names.contains("output.weight")) {
        throw FileError(model.path, "lm_head.weight is missing, and config.json does not set "
                                    "tie_word_embeddings; download the whole language model");
    }
    model.tensors.insert(model.tensors.begin(), architecture.derived_tensors.begin(),
                         architecture.derived_tensors.end());
}

void check_embeddings(const Model &model, const JsonNode &vocabulary_size) {
    const Tensor *embeddings = model.find_tensor("token_embd.weight");
    if (!embeddings || embeddings->shape.size() != 2) {
        throw FileError(model.path, "the token embeddings are missing; download the model again");
    }
    if (vocabulary_size.size() != embeddings->shape[1]) {
        throw vocabulary_size.must_be(
            fmt::format("{}, the rows of the token embeddings", embeddings->shape[1]));
    }
}

} // namespace

Model read_folder(const fs::path &folder, const LoadOptions &options) {
    if (!fs::exists(folder / "config.json")) {
        throw FileError(folder, "the folder has no config.json; name a Hugging Face model's "
                                "folder, or a GGUF file itself");
    }
    const JsonNode config = JsonNode::read(folder / "config.json");
    Metadata metadata;
    const Architecture architecture = translate_config(config, metadata);
    metadata.set("general.type", "model");
    metadata.set("general.name", model_name(folder));

    Model model = read_safetensors(folder, options, [&](std::string_view name) {
        return std::ranges::none_of(architecture.buffers,
                                    [&](std::string_view end) { return name.ends_with(end); });
    });
    translate_tensors(model, architecture);
    check_embeddings(model, config["vocab_size"]);

    translate_tokenizer(folder, config, config["vocab_size"].size(), metadata);
    model.metadata = std::move(metadata);
    return model;
}

} // namespace backplane::huggingface
