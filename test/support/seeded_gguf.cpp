#include "seeded_gguf.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <numeric>
#include <thread>

#include "backplane/formats.hpp"
#include "huggingface/folder.hpp"
#include "quantizer.hpp"
#include "random_blocks.hpp"
#include "recipes.hpp"
#include "seeded_heads.hpp"
#include "seeded_model.hpp"
#include "seeded_random.hpp"
#include "seeded_tensors.hpp"
#include "tensor_views.hpp"
#include "test_files.hpp"
#include "token_spelling.hpp"

namespace backplane::test {
namespace {

// What all tokens have in common grows from layer to layer in a random model, until they all choose
// the same experts. So here biases are slight, and attention adds little to a token's embedding.
double gain_for_even_routing(std::string_view name, uint64_t row_length) {
    if (name.ends_with("bias") && !name.ends_with("dt_bias")) {
        return 0.02;
    }
    if (name.ends_with("embed_tokens.weight") || name.ends_with(".embeddings.weight")) {
        return std::sqrt(row_length);
    }
    return name.ends_with("o_proj.weight") || name.ends_with("out_proj.weight") ? 0.1 : 1;
}

// Its values are made as they are read.
Tensor unstored_tensor(const SeededTensor &seeded, double gain, uint64_t seed) {
    if (seeded.is_bytes) {
        throw std::invalid_argument("leave quantization_config out, and ask for the type mxfp4");
    }
    const auto read = [start = SeededRandom(seed, seeded.name), center = seeded.center,
                       spread = gain * seeded.spread](uint64_t first, uint64_t count,
                                                      std::byte *out) {
        SeededRandom random = start;
        random.skip(first);
        for (uint64_t i = 0; i < count; ++i) {
            const auto value = static_cast<float>(center + spread * random.uniform());
            std::memcpy(out + i * sizeof value, &value, sizeof value);
        }
    };
    return computed({.name = seeded.name, .shape = {seeded.shape.rbegin(), seeded.shape.rend()}},
                    sizeof(float), read);
}

// Trained routers prefer some experts. Here the scores of each expert vary by a factor between 1
// and exp(-skew), and those that vary more are chosen more.
Tensor with_skewed_rows(const Tensor &router, double skew) {
    const uint64_t columns = router.shape[0];
    return computed(
        router, sizeof(float) * columns, [=](uint64_t first, uint64_t count, std::byte *out) {
            std::vector<float> rows(count * columns);
            router.read(sizeof(float) * first * columns, std::as_writable_bytes(std::span(rows)));
            for (size_t i = 0; i < rows.size(); ++i) {
                const uint64_t expert = first + i / columns;
                const double rank = std::fmod(static_cast<double>(expert) * std::numbers::phi, 1);
                rows[i] *= static_cast<float>(std::exp(-skew * rank));
            }
            std::memcpy(out, rows.data(), sizeof(float) * rows.size());
        });
}

Model unstored_model(std::string_view config, uint64_t seed) {
    const TemporaryDirectory folder;
    write_folder_without_weights(config, folder.path());
    const std::vector<SeededTensor> all = seeded_tensors(JsonNode::parse("config.json", config));
    const auto has = [&](std::string_view part) {
        return std::ranges::any_of(all, [&](const SeededTensor &tensor) {
            return tensor.name.find(part) != std::string::npos;
        });
    };
    // Tied embeddings must stay small, for the logits' sake.
    const bool evens_routing = has("experts") && has("lm_head");
    const auto read_weights = [&](const huggingface::IsWanted &is_wanted) {
        Model model;
        for (const SeededTensor &tensor : all) {
            const double gain =
                evens_routing ? gain_for_even_routing(tensor.name, tensor.shape.back()) : 1;
            if (is_wanted(tensor.name)) {
                model.tensors.push_back(unstored_tensor(tensor, gain, seed));
            }
        }
        return model;
    };
    return with_head_inside(huggingface::read_folder(folder.path(), read_weights));
}

double first_row_deviation(const Tensor &tensor) {
    std::vector<float> row(tensor.shape[0]);
    tensor.read(0, std::as_writable_bytes(std::span(row)));
    return std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) /
                     static_cast<double>(row.size()));
}

// Matrices are cut from rings of random blocks, one for each type and size of weight.
class BlockRings {
public:
    explicit BlockRings(uint64_t seed) : seed_(seed) {}

    void refill(Tensor &matrix, bp_type type, double wanted_deviation) {
        const long half_octaves = std::lround(2 * std::log2(wanted_deviation));
        std::vector<std::byte> &ring = rings_[{type, half_octaves}];
        if (ring.empty()) {
            const double deviation = std::exp2(static_cast<double>(half_octaves) / 2);
            ring = random_blocks(type, ring_blocks, deviation, seed_ + rings_.size());
        }
        const uint64_t first_block = SeededRandom(seed_, matrix.name).next() % ring_blocks;
        matrix.type = type;
        matrix.read = [&ring, start = first_block * bp_traits(type).block_bytes](
                          uint64_t offset, std::span<std::byte> out) {
            for (uint64_t at = (start + offset) % ring.size(); !out.empty(); at = 0) {
                const size_t size = std::min<uint64_t>(out.size(), ring.size() - at);
                std::memcpy(out.data(), &ring[at], size);
                out = out.subspan(size);
            }
        };
    }

private:
    // A prime above the size of any vocabulary, so that no two tokens get the same row.
    static constexpr uint64_t ring_blocks = 262147;

    uint64_t seed_;
    std::map<std::pair<bp_type, long>, std::vector<std::byte>> rings_;
};

// A server's benchmark must stream text, so each token that pads the vocabulary becomes a word of
// its own. So does each byte above 127, since llama-server fails an answer that is not UTF-8.
void give_tokens_words(Metadata &metadata) {
    constexpr size_t letters = 26;
    const StringList &old = metadata.get_strings("tokenizer.ggml.tokens");
    std::vector<int32_t> types = *metadata.find_array<int32_t>("tokenizer.ggml.token_type");
    StringList tokens;
    for (size_t id = 0; id < old.size(); ++id) {
        std::string text(old[id]);
        if (types[id] == static_cast<int32_t>(TokenType::unused) || (id > 127 && id < 256)) {
            types[id] = static_cast<int32_t>(TokenType::normal);
            text = id % 2 == 0 ? "\u0120" : ""; // A byte-level vocabulary spells a space so.
            for (size_t rest = id; rest != 0; rest /= letters) {
                text += static_cast<char>('a' + rest % letters);
            }
        }
        tokens.push_back(text);
    }
    metadata.set("tokenizer.ggml.tokens", std::move(tokens));
    metadata.set("tokenizer.ggml.token_type", types);
}

} // namespace

bp_type weight_type_named(std::string_view name) {
    const auto is_named = [&](std::string_view known) {
        return std::ranges::equal(name, known, {}, {},
                                  [](unsigned char letter) { return std::tolower(letter); });
    };
    for (const Recipe &recipe : known_recipes()) {
        if (is_named(recipe.name) && !recipe.is_small) {
            return recipe.type;
        }
    }
    for (const bp_type type : formats::kTypes) {
        if (is_named(bp_traits(type).name)) {
            return type;
        }
    }
    throw std::invalid_argument(fmt::format("no weight type is called '{}'", name));
}

void write_seeded_gguf(std::string_view config, const std::filesystem::path &path, bp_type type,
                       uint64_t seed) {
    Model model = unstored_model(config, seed);
    model.metadata.set("general.name", path.stem().string());
    give_tokens_words(model.metadata);

    const auto is_experts = [](const Tensor &tensor) {
        return tensor.name.ends_with("_exps.weight");
    };
    const bool only_experts =
        type == BP_TYPE_MXFP4 && std::ranges::any_of(model.tensors, is_experts);
    const TypeChooser chooser(model, only_experts ? bp_type{BP_TYPE_Q8_0} : type, false);
    BlockRings rings(seed);
    std::vector<Tensor> scales;
    const JsonNode skew = JsonNode::parse("config.json", config)["routing_skew"];
    for (Tensor &tensor : model.tensors) {
        if (skew && tensor.name.ends_with("ffn_gate_inp.weight")) {
            tensor = with_skewed_rows(tensor, skew.positive_number_or(1));
        }
        const bp_type chosen = only_experts && is_experts(tensor) ? type : chooser.choose(tensor);
        const std::string layer = tensor.name.substr(0, tensor.name.rfind('.'));
        if (chosen == BP_TYPE_F8_E4M3 && layer.starts_with("blk.") &&
            !model.find_tensor(layer + ".scale")) {
            constexpr double quant_deviation = 64;
            const auto scale = static_cast<float>(first_row_deviation(tensor) / quant_deviation);
            scales.push_back(make_vector(
                layer + ".scale", std::vector(tensor.element_count() / tensor.shape[0], scale)));
            scales.push_back(make_vector(layer + ".input_scale", {1}));
            rings.refill(tensor, chosen, quant_deviation);
        } else if (chosen != BP_TYPE_F32) {
            rings.refill(tensor, chosen == BP_TYPE_F8_E4M3 ? bp_type{BP_TYPE_BF16} : chosen,
                         first_row_deviation(tensor));
        }
    }
    model.tensors.insert(model.tensors.end(), scales.begin(), scales.end());
    quantize(model, path,
             {.type = std::nullopt,
              .threads = std::thread::hardware_concurrency(),
              .keeps_own_types = true});
}

} // namespace backplane::test
