#include "old_model.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/format.h>

#include "foreign_file.hpp"
#include "gguf.hpp"
#include "part.hpp"
#include "tensor_views.hpp"

namespace backplane::legacy {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t max_part_count = 64; // LLaMA 65B has 8

// Says what each part of a model holds of a tensor.
enum class Share : uint8_t { whole, some_rows, some_columns };

struct Role {
    std::string name; // GGUF's
    Share share;
};

// The keys are the file's names for the tensors.
std::map<std::string, Role> roles_of(uint32_t layer_count) {
    std::map<std::string, Role> roles;
    const auto add = [&](const std::string &old_name, const std::string &name, Share share) {
        roles[old_name + ".weight"] = {name + ".weight", share};
    };
    add("tok_embeddings", "token_embd", Share::some_columns);
    add("norm", "output_norm", Share::whole);
    add("output", "output", Share::some_rows);
    for (uint32_t layer = 0; layer < layer_count; ++layer) {
        const std::string old = fmt::format("layers.{}.", layer);
        const std::string block = fmt::format("blk.{}.", layer);
        add(old + "attention_norm", block + "attn_norm", Share::whole);
        add(old + "attention.wq", block + "attn_q", Share::some_rows);
        add(old + "attention.wk", block + "attn_k", Share::some_rows);
        add(old + "attention.wv", block + "attn_v", Share::some_rows);
        add(old + "attention.wo", block + "attn_output", Share::some_columns);
        add(old + "ffn_norm", block + "ffn_norm", Share::whole);
        add(old + "feed_forward.w1", block + "ffn_gate", Share::some_rows);
        add(old + "feed_forward.w2", block + "ffn_down", Share::some_columns);
        add(old + "feed_forward.w3", block + "ffn_up", Share::some_rows);
    }
    return roles;
}

// The parts share the embeddings by columns.
uint32_t count_parts(const Part &part, const fs::path &path) {
    const auto embeddings = std::ranges::find(part.tensors, "tok_embeddings.weight", &Tensor::name);
    if (embeddings == part.tensors.end()) {
        return 1;
    }
    const uint64_t columns = embeddings->shape[0];
    if (part.header.width % columns != 0 || part.header.width / columns > max_part_count) {
        throw not_llama(path, fmt::format("embeddings of {} values are no share of a width of {}",
                                          columns, part.header.width));
    }
    return part.header.width / columns;
}

fs::path part_path(const fs::path &first, uint32_t index) {
    return index == 0 ? first : fs::path(fmt::format("{}.{}", first.string(), index));
}

// Nothing in a part says which one it is, so its name must.
fs::path first_part(const fs::path &path, uint32_t count) {
    fs::path stem = fs::path(path).replace_extension();
    for (uint32_t index = 1; index < count; ++index) {
        if (part_path(stem, index) == path && !fs::exists(part_path(path, 1))) {
            return stem;
        }
    }
    return path;
}

bool are_alike(const Tensor &a, const Tensor &b) {
    return a.name == b.name && a.type == b.type && a.retired_type == b.retired_type &&
           a.shape == b.shape;
}

std::vector<Part> read_parts(const Model &model, const Part &named, const LoadOptions &options) {
    std::vector<Part> parts;
    for (const fs::path &path : model.files) {
        const auto file = open_part(model, parts.size(), options);
        if (!has_magic(file->read_magic())) {
            throw foreign_part(model, path, "it is in another format");
        }
        const Part &part = parts.emplace_back(read_part(file));
        if (part.header != named.header) {
            throw foreign_part(model, path, "its format, sizes or vocabulary differ");
        }
        if (!std::ranges::equal(part.tensors, named.tensors, are_alike)) {
            throw foreign_part(model, path, "its tensors differ in name, type or shape");
        }
    }
    return parts;
}

void read_stacked(const std::vector<Tensor> &pieces, uint64_t first, uint64_t count,
                  std::byte *out) {
    const uint64_t row_bytes = bp_row_bytes(pieces[0].type, pieces[0].shape[0]);
    const uint64_t height = pieces[0].shape[1];
    for (uint64_t row = first; row < first + count;) {
        const uint64_t rows = std::min(first + count - row, height - row % height);
        pieces[row / height].read(row % height * row_bytes,
                                  {out + (row - first) * row_bytes, rows * row_bytes});
        row += rows;
    }
}

// Parts were quantized one by one, so no block lies across two of them.
void read_side_by_side(const std::vector<Tensor> &pieces, uint64_t first, uint64_t count,
                       std::byte *out) {
    const uint64_t piece_bytes = bp_row_bytes(pieces[0].type, pieces[0].shape[0]);
    std::vector<std::byte> rows(count * piece_bytes);
    for (size_t index = 0; index < pieces.size(); ++index) {
        pieces[index].read(first * piece_bytes, rows);
        for (uint64_t row = 0; row < count; ++row) {
            std::copy_n(&rows[row * piece_bytes], piece_bytes,
                        out + (row * pieces.size() + index) * piece_bytes);
        }
    }
}

Tensor joined(std::vector<Tensor> pieces, Share share) {
    Tensor whole = pieces[0];
    if (pieces.size() == 1 || share == Share::whole) {
        return whole;
    }
    whole.shape[share == Share::some_rows ? 1 : 0] *= pieces.size();
    const uint64_t row_bytes = bp_row_bytes(whole.type, whole.shape[0]);
    const auto read = share == Share::some_rows ? read_stacked : read_side_by_side;
    return computed(std::move(whole), row_bytes, std::bind_front(read, std::move(pieces)));
}

std::vector<Tensor> join_tensors(const std::vector<Part> &parts, const fs::path &path) {
    std::vector<Tensor> tensors;
    if (parts[0].tensors.empty()) {
        return tensors; // only a vocabulary
    }
    std::map<std::string, Role> unfilled = roles_of(parts[0].header.layer_count);
    for (const Tensor &tensor : parts[0].tensors) {
        const auto role = unfilled.extract(tensor.name);
        if (!role || tensor.shape.size() != (role.mapped().share == Share::whole ? 1 : 2)) {
            throw not_llama(path,
                            fmt::format("tensor {} has no place", quoted_excerpt(tensor.name)));
        }
        std::vector<Tensor> pieces;
        for (const Part &part : parts) {
            pieces.push_back(part.tensors[tensors.size()]);
        }
        tensors.push_back(joined(std::move(pieces), role.mapped().share));
        tensors.back().name = role.mapped().name;
    }
    return tensors;
}

// Much of this is not in the files, but was fixed in the program that read them.
void add_hyperparameters(const Header &header, Model &model) {
    const auto rows_of = [&](std::string_view name, uint64_t fallback) {
        const Tensor *matrix = model.find_tensor(name);
        return static_cast<uint32_t>(matrix ? matrix->shape[1] : fallback);
    };
    const uint32_t head_size = header.width / header.head_count;
    const uint32_t kv_head_count = rows_of("blk.0.attn_k.weight", header.width) / head_size;
    const uint32_t hidden_width =
        rows_of("blk.0.ffn_gate.weight", round_up(8 * header.width / 3, header.hidden_multiple));
    // Only grouped heads tell Llama 2 from LLaMA.
    const bool is_llama_2 = kv_head_count < header.head_count;
    // Code Llama has 16 more tokens than LLaMA, or else the 48 grouped layers of its 34B.
    const bool is_code_llama = rows_of("token_embd.weight", 0) == 32016 ||
                               (is_llama_2 && header.layer_count == 48 && header.width == 8192);

    Metadata &metadata = model.metadata;
    metadata.set("general.architecture", "llama");
    metadata.set("general.name", model.path.stem().string());
    metadata.set("llama.block_count", header.layer_count);
    metadata.set("llama.context_length", is_code_llama ? 16384U : is_llama_2 ? 4096U : 2048U);
    metadata.set("llama.embedding_length", header.width);
    metadata.set("llama.feed_forward_length", hidden_width);
    metadata.set("llama.attention.head_count", header.head_count);
    metadata.set("llama.attention.head_count_kv", kv_head_count);
    metadata.set("llama.attention.layer_norm_rms_epsilon",
                 is_llama_2 || is_code_llama ? 1e-5f : 1e-6f);
    metadata.set("llama.rope.dimension_count", head_size);
    metadata.set("llama.rope.freq_base", is_code_llama ? 1e6f : 1e4f);
}

void name_container(Container container, Model &model) {
    constexpr auto names = std::to_array<std::pair<std::string_view, uint32_t>>(
        {{"ggml", 0}, {"ggmf", 1}, {"ggjt", 1}, {"ggjt", 2}, {"ggjt", 3}});
    std::tie(model.format, model.version) = names.at(static_cast<size_t>(container));
}

} // namespace

bool has_magic(std::string_view start) {
    return std::ranges::any_of(std::array{"lmgg", "fmgg", "tjgg"},
                               [&](std::string_view magic) { return magic.starts_with(start); });
}

Model read_model(const std::shared_ptr<const InputFile> &file, const LoadOptions &options) {
    const Part named = read_part(file);
    Model model{.path = file->path(), .parts = count_parts(named, file->path())};
    const fs::path first = first_part(model.path, model.parts);
    for (uint32_t index = 0; index < model.parts; ++index) {
        model.files.push_back(part_path(first, index));
    }
    name_container(named.header.container, model);
    model.tensors = join_tensors(
        model.parts == 1 ? std::vector{named} : read_parts(model, named, options), model.path);
    add_hyperparameters(named.header, model);
    translate_vocabulary(named.header, model.metadata);
    return model;
}

} // namespace backplane::legacy
