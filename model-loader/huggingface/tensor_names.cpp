#include "architecture.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

constexpr std::string_view shard_prefix = "shard_";

// "model.layers.7.mlp.up_proj.weight" is {"layers.*.mlp.up_proj", {"7"}, ".weight"}.
struct TensorName {
    std::string pattern;
    std::vector<std::string> numbers;
    std::string suffix;
};

TensorName parse_name(std::string_view name) {
    name = without_wrappers(name);
    TensorName parsed;
    for (const std::string_view suffix : {".weight", ".bias"}) {
        if (name.ends_with(suffix)) {
            parsed.suffix = suffix;
        }
    }
    name.remove_suffix(parsed.suffix.size());
    for (size_t begin = 0, end = 0; end < name.size(); begin = end + 1) {
        end = std::min(name.find('.', begin), name.size());
        std::string_view word = name.substr(begin, end - begin);
        parsed.pattern.append(begin == 0 ? "" : ".");
        if (word.starts_with(shard_prefix)) {
            parsed.pattern.append(shard_prefix);
            word.remove_prefix(shard_prefix.size());
        }
        const bool is_number = word.find_first_not_of("0123456789") == std::string_view::npos;
        if (is_number || word == "*") {
            parsed.numbers.emplace_back(word);
        }
        parsed.pattern.append(is_number ? "*" : word);
    }
    return parsed;
}

bool only_drafts(std::string_view name, const Architecture &architecture) {
    constexpr std::string_view layers = "layers.";
    uint32_t layer = 0;
    if (architecture.first_drafting_layer != 0 && name.starts_with(layers)) {
        std::from_chars(name.data() + layers.size(), name.data() + name.size(), layer);
    }
    return name.starts_with("mtp.") || (layer != 0 && layer >= architecture.first_drafting_layer);
}

Tensor apply(const TensorRule &rule, const TensorName &name, Tensor tensor) {
    if (tensor.shape.size() == 1) {
        tensor = widened_to_f32(std::move(tensor));
    }
    if (rule.rearrange) {
        tensor = rule.rearrange(std::move(tensor));
    }
    tensor.name = std::string(rule.gguf_name) + name.suffix;
    if (const size_t star = tensor.name.find('*'); star != std::string::npos) {
        tensor.name.replace(star, 1, name.numbers.at(0));
    }
    return tensor;
}

// These are the matrices of experts, or the shards of one large matrix.
struct NumberedTensors {
    std::map<std::string, Tensor> by_number;
    bool are_shards = false;
};

Tensor join(const NumberedTensors &parts) {
    std::vector<Tensor> matrices;
    while (matrices.size() < parts.by_number.size()) {
        const auto next = parts.by_number.find(std::to_string(matrices.size()));
        if (next == parts.by_number.end()) {
            throw std::invalid_argument(
                fmt::format("{} {} of {} is missing", parts.are_shards ? "shard" : "expert",
                            matrices.size(), parts.by_number.begin()->second.name));
        }
        matrices.push_back(next->second);
    }
    return (parts.are_shards ? concatenated : stacked)(std::move(matrices));
}

std::vector<Tensor> translated(const Model &model, const Architecture &architecture) {
    std::vector<Tensor> tensors = architecture.derived_tensors;
    std::map<std::string, NumberedTensors> stacks;
    for (const Tensor &stored : model.tensors) {
        const TensorName name = parse_name(stored.name);
        if (std::ranges::count(architecture.tensors, name.pattern, &TensorRule::name) == 0) {
            throw FileError(model.path,
                            "tensor {} has no place in the architecture that config.json names; "
                            "only plain language models are supported",
                            quoted_excerpt(stored.name));
        }
        for (const TensorRule &rule : architecture.tensors) {
            if (rule.name != name.pattern) {
                continue;
            }
            const Tensor tensor = apply(rule, name, stored);
            if (name.numbers.size() < 2) {
                tensors.push_back(tensor);
                continue;
            }
            NumberedTensors &parts = stacks[tensor.name];
            parts.are_shards = rule.name.find(shard_prefix) != std::string::npos;
            if (!parts.by_number.emplace(name.numbers[1], tensor).second) {
                throw std::invalid_argument("tensor " + stored.name + " is stored twice");
            }
        }
    }
    for (const auto &[name, parts] : stacks) {
        tensors.push_back(join(parts));
    }

    std::set<std::string_view> names;
    for (const Tensor &tensor : tensors) {
        if (!names.insert(tensor.name).second) {
            throw std::invalid_argument("tensor " + tensor.name + " is stored twice");
        }
    }
    return tensors;
}

} // namespace

std::string_view without_wrappers(std::string_view name) {
    for (const std::string_view wrapper :
         {"model.", "language_model.", "text_model.", "model.", "transformer.", "backbone.",
          "bert.", "roberta.", "nomic_bert."}) {
        if (name.starts_with(wrapper)) {
            name.remove_prefix(wrapper.size());
        }
    }
    return name;
}

TensorUse use_of(std::string_view name, const Architecture &architecture) {
    constexpr std::string_view towers[] = {
        "audio_tower.",           "embed_audio.",     "embed_vision.", "vision_tower.", "visual.",
        "multi_modal_projector.", "vision_embedder.", "vision_model.", "connector."};
    name = without_wrappers(name);
    if (std::ranges::any_of(towers, [&](auto tower) { return name.starts_with(tower); })) {
        return TensorUse::other_tower;
    }
    if (std::ranges::any_of(architecture.unused_modules,
                            [&](auto start) { return name.starts_with(start); })) {
        return TensorUse::none;
    }
    const bool is_buffer =
        std::ranges::any_of(architecture.buffers, [&](auto end) { return name.ends_with(end); });
    return is_buffer                         ? TensorUse::none
           : only_drafts(name, architecture) ? TensorUse::draft_head
                                             : TensorUse::language;
}

void translate_tensors(Model &model, const Architecture &architecture) {
    try {
        model.tensors = translated(model, architecture);
    } catch (const std::invalid_argument &error) {
        throw FileError(model.path, "{}; download all the files of one model again",
                        printable(error.what()));
    }
}

} // namespace backplane::huggingface
