#include "model_spec.hpp"

#include <algorithm>
#include <cctype>
#include <stdexcept>

#include <fmt/format.h>

namespace backplane::hub {
namespace {

using Names = std::vector<std::string>;

std::string lower_case(std::string text) {
    std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
}

// The cache joins owner and name with "--", so neither may hold that.
bool is_valid_name(std::string_view name) {
    const auto is_allowed = [](unsigned char c) {
        return std::isalnum(c) || c == '-' || c == '_' || c == '.';
    };
    return !name.empty() && name.front() != '.' && name.find("--") == std::string_view::npos &&
           std::ranges::all_of(name, is_allowed);
}

// Image encoders lie beside the models and are named alike.
Names gguf_models(Names names) {
    std::erase_if(names, [](const std::string &name) {
        return !name.ends_with(".gguf") || name.find("mmproj") != std::string::npos;
    });
    std::ranges::sort(names);
    return names;
}

// The whole last word must match, so that F16 is not found in BF16, nor Q6_K in Q6_K_L.
bool is_of_quant(const std::string &file, const std::string &quant) {
    const std::string name = '/' + lower_case(file);
    const std::string ending = lower_case(quant) + (quant.ends_with(".gguf") ? "" : ".gguf");
    return std::ranges::any_of(std::string_view("/-._"),
                               [&](char separator) { return name.ends_with(separator + ending); });
}

Selection select_gguf(const Names &models, const Names &quants) {
    for (const std::string &quant : quants) {
        for (const std::string &model : models) {
            if (is_of_quant(model, quant)) {
                return {{model}, model};
            }
        }
    }
    return {};
}

Selection select_folder(const Names &available) {
    const auto has = [&](std::string_view name) { return std::ranges::count(available, name) > 0; };
    const bool is_sharded = !has("model.safetensors");
    if (!has("config.json") || (is_sharded && !has("model.safetensors.index.json"))) {
        return {};
    }
    Selection selection;
    for (const char *name : {"config.json", "generation_config.json", "tokenizer.json",
                             "tokenizer_config.json", "chat_template.jinja"}) {
        if (has(name)) {
            selection.files.emplace_back(name);
        }
    }
    selection.files.emplace_back(is_sharded ? "model.safetensors.index.json" : "model.safetensors");
    for (const std::string &name : available) {
        if (is_sharded && name.starts_with("model") && name.ends_with(".safetensors") &&
            name.find('/') == std::string::npos) {
            selection.files.push_back(name);
        }
    }
    return selection;
}

} // namespace

ModelSpec ModelSpec::parse(std::string_view text) {
    const std::string_view repository = text.substr(0, text.find(':'));
    const std::string_view owner = repository.substr(0, repository.find('/'));
    const auto after = [](std::string_view whole, std::string_view start) {
        return std::string(whole.substr(std::min(start.size() + 1, whole.size())));
    };
    ModelSpec spec{std::string(owner), after(repository, owner), after(text, repository)};
    if (!is_valid_name(spec.owner) || !is_valid_name(spec.name)) {
        throw std::invalid_argument(
            fmt::format("'{}' is not OWNER/REPO[:QUANT], such as openai-community/gpt2", text));
    }
    return spec;
}

Selection select_files(const ModelSpec &spec, const Names &available) {
    const Names models = gguf_models(available);
    if (!spec.quant.empty()) {
        return select_gguf(models, {spec.quant});
    }
    // Where a repository has both, a quantized file is the smaller download and the faster model.
    if (Selection usual = select_gguf(models, {"Q4_K_M", "Q8_0", "Q4_0"}); !usual.files.empty()) {
        return usual;
    }
    if (Selection folder = select_folder(available); !folder.files.empty()) {
        return folder;
    }
    return models.size() == 1 ? Selection{models, models.front()} : Selection{};
}

std::string explain_empty_selection(const ModelSpec &spec, const Names &available) {
    const Names models = gguf_models(available);
    if (!models.empty()) {
        return fmt::format("{} has no {} file in one part; after the colon, name one of: {}",
                           spec.repository(), spec.quant.empty() ? "Q4_K_M" : spec.quant,
                           fmt::join(models, ", "));
    }
    if (!spec.quant.empty()) {
        return fmt::format("{} has no GGUF files; leave out :{}", spec.repository(), spec.quant);
    }
    return fmt::format("{} has neither a GGUF file nor config.json with safetensors weights",
                       spec.repository());
}

} // namespace backplane::hub
