#include <map>

#include <fmt/format.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "console.hpp"
#include "file_error.hpp"
#include "json_output.hpp"
#include "local_models.hpp"
#include "log.hpp"
#include "model.hpp"

namespace backplane {
namespace {

// Longer ones are vocabularies and the like, and are only described.
constexpr size_t longest_array_shown = 256;

// By way of its shortest spelling, so that 1e-05 is not shown as 9.999999747378752e-06.
double widened(float number) {
    const std::string text = fmt::format("{}", number);
    double result = 0;
    std::from_chars(text.data(), text.data() + text.size(), result);
    return result;
}

Json element_json(const Value &value, size_t index) {
    if (value.type == ValueType::f32) {
        return widened(static_cast<float>(std::get<double>(value[index])));
    }
    return std::visit([](auto element) { return Json(element); }, value[index]);
}

Json value_json(const Value &value) {
    if (!value.is_array) {
        return element_json(value, 0);
    }
    if (value.size() > longest_array_shown) {
        return {{"type", value.type_name()}, {"length", value.size()}};
    }
    Json array = Json::array();
    for (size_t i = 0; i < value.size(); ++i) {
        array.push_back(element_json(value, i));
    }
    return array;
}

std::string type_in_file(const Tensor &tensor) {
    return tensor.retired_type.empty() ? tensor.type_name() : std::string(tensor.retired_type);
}

// Says so on standard error if the model holds types that no backend runs.
void warn_of_foreign_types(const Model &model) {
    std::map<std::string, size_t> counts;
    for (const Tensor &tensor : model.tensors) {
        if (!bp_traits(tensor.type).name) {
            ++counts[tensor.type_name()];
        }
    }
    for (const auto &[type, count] : counts) {
        log_warning(
            fmt::format("this model cannot be run: type {}, in {} of its tensors, is not supported",
                        type, count));
    }
}

Json model_json(const Model &model) {
    Json tensors = Json::array();
    for (const Tensor &tensor : model.tensors) {
        const uint64_t bytes = tensor.byte_count();
        tensors.push_back({{"name", tensor.name},
                           {"type", type_in_file(tensor)},
                           {"shape", tensor.shape},
                           {"bytes", bytes == 0 ? Json() : Json(bytes)}});
    }
    Json metadata = Json::object();
    for (const auto &[key, value] : model.metadata.entries()) {
        metadata[key] = value_json(value);
    }
    return {{"format", model.format},
            {"version", model.version == 0 ? Json() : Json(model.version)},
            {"parts", model.parts},
            {"architecture", metadata.value("general.architecture", Json())},
            {"tensors", std::move(tensors)},
            {"metadata", std::move(metadata)}};
}

std::string value_text(const Value &value) {
    if (value.is_array) {
        return value.type_name();
    }
    return value.type == ValueType::string ? quoted_excerpt(value.strings[0])
                                           : element_json(value, 0).dump();
}

void print_model(const Model &model) {
    uint64_t weights = 0;
    uint64_t bytes = 0;
    for (const Tensor &tensor : model.tensors) {
        weights += tensor.element_count();
        bytes += tensor.byte_count();
    }
    fmt::print("{}, {} tensors, {:.2f} million weights, {:.1f} MB\n\n", model.container(),
               model.tensors.size(), static_cast<double>(weights) / 1e6,
               static_cast<double>(bytes) / 1e6);
    for (const auto &[key, value] : model.metadata.entries()) {
        fmt::print("{:<42} {}\n", escape_controls(printable(key)),
                   escape_controls(value_text(value)));
    }
    fmt::print("\n");
    for (const Tensor &tensor : model.tensors) {
        fmt::print("{:<42} {:<7} [{}]\n", escape_controls(printable(tensor.name)),
                   type_in_file(tensor), fmt::join(tensor.shape, ", "));
    }
}

} // namespace

void inspect_command(CommandLine &line) {
    CommonOptions common(line);
    std::filesystem::path path;
    line.positional("MODEL", path,
                    "A model file, a Hugging Face folder, or a name that `list` shows");
    line.parse();

    const Model model = load_model(locate_local_model(path.string(), common.settings),
                                   {.map = false, .only_describes = true});
    warn_of_foreign_types(model);
    if (common.json) {
        print_json(model_json(model));
    } else {
        print_model(model);
    }
}

} // namespace backplane
