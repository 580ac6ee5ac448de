// Checks an adapter against its model, and reads one from GGUF.
#include <algorithm>
#include <cmath>

#include "additions.hpp"
#include "file_error.hpp"
#include "gguf.hpp"
#include "readers.hpp"

namespace backplane {
namespace additions {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t max_rank = 4096;

// Returns the model's matrices whose rows, one after the other, are those of `name`.
std::vector<const Tensor *> parts_of(const Model &model, const std::string &name) {
    if (const Tensor *whole = model.find_tensor(name)) {
        return {whole};
    }
    const std::pair<std::string_view, std::vector<std::string_view>> joined[] = {
        {"attn_qkv.weight", {"attn_q", "attn_k", "attn_v"}},
        {"ffn_gate_up.weight", {"ffn_gate", "ffn_up"}},
        {"ffn_gate_up.weight", {"ffn_up"}},
        {"ffn_gate_up_shexp.weight", {"ffn_gate_shexp", "ffn_up_shexp"}},
    };
    for (const auto &[ending, stems] : joined) {
        std::vector<const Tensor *> parts;
        for (const std::string_view stem : stems) {
            const std::string layer =
                name.substr(0, name.size() - std::min(name.size(), ending.size()));
            parts.push_back(model.find_tensor(fmt::format("{}{}.weight", layer, stem)));
        }
        if (name.ends_with(ending) && std::ranges::count(parts, nullptr) == 0) {
            return parts;
        }
    }
    return {};
}

void read_gguf_adapter(Adapter &adapter, const Model &model) {
    const auto input = std::make_shared<const InputFile>(adapter.path);
    if (input->read_magic() != gguf_magic) {
        throw FileError(adapter.path, "this is no adapter that can be read; name a GGUF file, or a "
                                      "folder with adapter_config.json and "
                                      "adapter_model.safetensors");
    }
    const Model file = read_gguf(input, {});
    const Metadata &keys = file.metadata;
    if (keys.find<std::string>("adapter.type") != "lora") {
        throw FileError(adapter.path, "this is not a LoRA adapter; a model goes after -m");
    }
    if (keys.contains("adapter.alora.invocation_tokens")) {
        throw FileError(adapter.path, "this adapter is activated by tokens (aLoRA), which is not "
                                      "supported; use a plain LoRA adapter");
    }
    if (architecture_of(file) != architecture_of(model)) {
        throw FileError(adapter.path,
                        "the adapter is for the architecture {}, and the model's is {}; name the "
                        "model that it was trained on",
                        quoted_excerpt(architecture_of(file)),
                        quoted_excerpt(architecture_of(model)));
    }
    const float alpha = keys.find<float>("adapter.lora.alpha").value_or(0);
    for (auto &[name, update] : pair_matrices(file, ".lora_a", ".lora_b")) {
        update.factor = alpha != 0 ? alpha / static_cast<float>(update.rank()) : 1;
        if (!add_update(adapter, model, name, update)) {
            throw FileError(adapter.path,
                            "the adapter changes {}, which the model lacks; name the model that it "
                            "was trained on",
                            quoted_excerpt(name));
        }
    }
}

// A folder may be named by either of its files.
fs::path folder_or_file(const fs::path &path) {
    const bool is_inside =
        path.filename() == "adapter_model.safetensors" || path.filename() == "adapter_config.json";
    return is_inside ? fs::absolute(path).parent_path() : path;
}

std::string adapter_name(const Model &model, const fs::path &path) {
    fs::path whole = fs::absolute(path).lexically_normal();
    whole = whole.has_filename() ? whole : whole.parent_path();
    const std::string stem = (fs::is_directory(whole) ? whole.filename() : whole.stem()).string();
    std::string name = stem;
    const auto has_it = [&](const auto &adapter) { return adapter->name == name; };
    for (int number = 2; std::ranges::any_of(model.adapters, has_it); ++number) {
        name = fmt::format("{}-{}", stem, number);
    }
    return name;
}

} // namespace

std::map<std::string, LowRankUpdate> pair_matrices(const Model &file, std::string_view a_ending,
                                                   std::string_view b_ending) {
    std::map<std::string, LowRankUpdate> updates;
    for (const Tensor &tensor : file.tensors) {
        const bool is_a = tensor.name.ends_with(a_ending);
        if ((!is_a && !tensor.name.ends_with(b_ending)) || tensor.shape.size() != 2 ||
            tensor.name.starts_with("token_embd.")) {
            throw FileError(file.path,
                            "the adapter has the tensor {}, and only low-rank updates of linear "
                            "layers are supported; merge it into its model",
                            quoted_excerpt(tensor.name));
        }
        LowRankUpdate &update =
            updates[tensor.name.substr(0, tensor.name.size() - a_ending.size())];
        (is_a ? update.a : update.b) = tensor;
    }
    for (const auto &[name, update] : updates) {
        if (update.a.shape.empty() || update.b.shape.empty() ||
            update.a.shape[1] != update.b.shape[0] || update.b.shape[0] > max_rank) {
            throw FileError(file.path,
                            "the update of {} is not two matrices of one rank up to {}; download "
                            "the adapter again",
                            quoted_excerpt(name), max_rank);
        }
    }
    if (updates.empty()) {
        throw FileError(file.path, "the adapter has no weights; save or download it again");
    }
    return updates;
}

bool add_update(Adapter &adapter, const Model &model, const std::string &name,
                const LowRankUpdate &update) {
    const bool is_tied = name == "output.weight" && !model.find_tensor(name);
    const std::vector<const Tensor *> parts = parts_of(model, is_tied ? "token_embd.weight" : name);
    if (parts.empty()) {
        return false;
    }
    const uint64_t columns = parts[0]->shape[0];
    uint64_t rows = 0;
    for (const Tensor *part : parts) {
        rows += part->element_count() / columns;
    }
    if (update.a.shape[0] != columns || update.b.shape[1] != rows) {
        throw FileError(
            adapter.path,
            "the adapter changes {} as a matrix of {} x {}, and the model's is {} x {}; "
            "name the model that it was trained on",
            name, update.b.shape[1], update.a.shape[0], rows, columns);
    }
    for (uint64_t first = 0; const Tensor *part : parts) {
        const uint64_t count = part->element_count() / columns;
        adapter.updates[is_tied ? name : part->name] = {update.a, row_range(update.b, first, count),
                                                        update.factor};
        first += count;
    }
    return true;
}

} // namespace additions

void attach_adapter(Model &model, const std::filesystem::path &path, float scale) {
    Adapter adapter{.path = additions::folder_or_file(path), .scale = scale};
    if (!std::isfinite(scale)) {
        throw FileError(path, "its scale is not a finite number; give one such as 0.5");
    }
    adapter.name = additions::adapter_name(model, adapter.path);
    if (std::filesystem::is_directory(adapter.path)) {
        additions::read_peft_folder(adapter, model);
    } else {
        additions::read_gguf_adapter(adapter, model);
    }
    model.adapters.push_back(std::make_shared<const Adapter>(std::move(adapter)));
}

} // namespace backplane
